// One step of Adam, AdamW or SGD with momentum, as torch.optim has them, with its default betas and epsilon.
#pragma once

#include "common/network/dual.h"
#include "common/network/kernels.h"

namespace fedtd::FEDTD_TARGET {

struct Descent {
    float step_size, epsilon, shrink, decay, momentum;
    bool sgd;
    bool is_first;  // the moments are zero, whatever their memory holds
    bool is_last;   // nothing will read them again

    // The optimiser's `number`-th step, from 1.
    FEDTD_DEVICE static Descent of(const Schedule& how, int number, bool is_last) {
        constexpr float kLogBeta1 = -0.10536051566f, kLogBeta2 = -0.00100050033f, kEpsilon = 1e-8f;
        const float root = sqrtf(-expm1f(number * kLogBeta2));
        return {how.sgd ? how.learning_rate : how.learning_rate * root / -expm1f(number * kLogBeta1),
                kEpsilon * root,
                how.decoupled ? 1 - how.learning_rate * how.weight_decay : 1,
                how.decoupled ? 0 : how.weight_decay,
                how.momentum,
                how.sgd,
                number == 1,
                is_last};
    }

    // SGD keeps its velocity in `mean`.
    FEDTD_DEVICE void apply(Strip& weight, Strip& mean, Strip& variance, Strip gradient) const {
        constexpr float kMeanRate = 0.1f, kVarianceRate = 0.001f;  // 1 - beta
        gradient = gradient + decay * weight;
        if (sgd) {
            mean = momentum * mean + gradient;
            weight = weight - step_size * mean;
            return;
        }
        mean = mean + kMeanRate * (gradient - mean);
        variance = variance + kVarianceRate * (gradient * gradient - variance);
        weight = shrink * weight - step_size * mean / (square_root(variance) + epsilon);
    }

    FEDTD_DEVICE void apply(float* weights, float* means, float* variances, int64_t place, Strip gradient) const {
        Strip weight = load_strip(weights + place);
        Strip mean = is_first ? Strip(0.0f) : load_strip(means + place);
        Strip variance = is_first || sgd ? Strip(0.0f) : load_strip(variances + place);
        apply(weight, mean, variance, gradient);
        store_strip(weights + place, weight);
        if (is_last) return;
        store_strip(means + place, mean);
        if (!sgd) store_strip(variances + place, variance);
    }
};

// The updates of Count Strips of weights from the `first` on, if their gradient is always zero.
template <int Count>
FEDTD_DEVICE void idle_groups(const IdleArgs& args, int64_t first) {
    const int64_t groups = args.weights.size / kStrip - first;
    Strip weights[Count]{}, means[Count]{}, variances[Count]{};
    for (int g = 0; g < Count && g < groups; ++g) weights[g] = load_strip(&args.weights[(first + g) * kStrip]);
    for (int step = 1; step <= args.schedule.epochs; ++step) {
        const Descent descent = Descent::of(args.schedule, step, false);
        for (int g = 0; g < Count && g < groups; ++g) {
            if (descent.decay == 0) {
                weights[g] = descent.shrink * weights[g];
            } else {
                descent.apply(weights[g], means[g], variances[g], 0.0f);
            }
        }
    }
    for (int g = 0; g < Count && g < groups; ++g)
        store_strip(&args.update[(first + g) * kStrip], weights[g] - load_strip(&args.weights[(first + g) * kStrip]));
}

}  // namespace fedtd::FEDTD_TARGET
