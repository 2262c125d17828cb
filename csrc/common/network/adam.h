// Adam and AdamW as torch.optim has them, with its default betas and epsilon.
#pragma once

#include "common/network/dual.h"

namespace fedtd::FEDTD_TARGET {

class Adam {
public:
    FEDTD_DEVICE explicit Adam(const Optimizer& how)
        : rate_(how.learning_rate),
          shrink_(how.decoupled ? 1 - how.learning_rate * how.weight_decay : 1),
          decay_(how.decoupled ? 0 : how.weight_decay) {}

    // Call before each step.
    FEDTD_DEVICE void advance() {
        fresh_ = mean_share_ == 0;
        mean_share_ += kMeanRate * (1 - mean_share_);
        variance_share_ += kVarianceRate * (1 - variance_share_);
        const float root = sqrtf(variance_share_);
        step_size_ = rate_ * root / mean_share_;
        epsilon_ = kEpsilon * root;
    }

    // On the first step the moments are zero, whatever their memory holds.
    FEDTD_DEVICE bool is_fresh() const { return fresh_; }

    FEDTD_DEVICE void step(Lanes& weight, Lanes& mean, Lanes& variance, Lanes gradient) const {
        gradient = gradient + decay_ * weight;
        mean = mean + kMeanRate * (gradient - mean);
        variance = variance + kVarianceRate * (gradient * gradient - variance);
        weight = shrink_ * weight - step_size_ * mean / (square_root(variance) + epsilon_);
    }

private:
    static constexpr float kMeanRate = 0.1f, kVarianceRate = 0.001f, kEpsilon = 1e-8f;  // the rates are 1 - beta
    float rate_, shrink_, decay_;
    float mean_share_ = 0, variance_share_ = 0;  // 1 - beta^t
    float step_size_ = 0, epsilon_ = 0;
    bool fresh_ = true;
};

// The update of the group-th Lanes of weights, if their gradient is always zero.
FEDTD_DEVICE void idle_group(const IdleArgs& args, int64_t group) {
    const Lanes start = load(&args.weights[group * kLanes]);
    Lanes weight = start, mean = 0.0f, variance = 0.0f;
    Adam adam(args.optimizer);
    for (int step = 0; step < args.optimizer.steps; ++step) {
        adam.advance();
        adam.step(weight, mean, variance, 0.0f);
    }
    store(&args.update[group * kLanes], weight - start);
}

}  // namespace fedtd::FEDTD_TARGET
