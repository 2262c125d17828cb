// One step of Adam, AdamW or SGD with momentum, as torch.optim has them, for clients that each count their own steps.
#pragma once

#include <cmath>

#include "common/sparse_products.h"

namespace fedtd {

struct SegmentDescentArgs {
    Segments segments;
    int64_t width;
    // The number of this step for each client, from 1. At 1 the moments are zero, whatever their memory holds, and a
    // client with 0 sits the step out.
    Span<const int64_t> steps;
    bool adam, decoupled;
    float learning_rate, weight_decay, momentum;
    Span<const float> gradient;
    // Unless they are empty, client k's gradient gains pulls[k] * (weights - anchors).
    Span<const float> pulls, anchors;
    Span<float> weights, means, variances;

    // For weights that multiply sparse features X, which are block-diagonal by client. The gradient, which may then be
    // empty, gains X^T * product_gradient, and next_product becomes X times the new weights.
    Segments nodes = {};
    CsrMatrix by_node = {}, by_row_held = {};
    Span<const float> product_gradient = {};
    Span<float> next_product = {};

    FEDTD_INLINE bool projects() const { return !nodes.ptr.empty(); }
};

// What is the same for all of a client's weights.
struct Descent {
    static constexpr float kMeanRate = 0.1f, kVarianceRate = 0.001f, kEpsilon = 1e-8f;  // the rates are 1 - beta
    float shrink, decay, pull, momentum, step_size, epsilon;

    FEDTD_INLINE Descent(const SegmentDescentArgs& args, int64_t client)
        : shrink(args.decoupled ? 1 - args.learning_rate * args.weight_decay : 1),
          decay(args.decoupled ? 0 : args.weight_decay),
          pull(args.pulls.empty() ? 0 : args.pulls[client]),
          momentum(args.momentum),
          step_size(args.learning_rate),
          epsilon(0) {
        if (!args.adam) return;
        const auto step = static_cast<float>(args.steps[client]);
        const float root = sqrtf(-expm1f(step * log1pf(-kVarianceRate)));
        step_size *= root / -expm1f(step * log1pf(-kMeanRate));
        epsilon = kEpsilon * root;
    }

    FEDTD_INLINE void apply(bool adam, bool fresh, float gradient, float anchor, float& weight, float& mean,
                            float& variance) const {
        const float before = weight, old_mean = fresh ? 0.0f : mean;
        gradient += pull * (before - anchor) + decay * before;
        if (!adam) {
            mean = momentum * old_mean + gradient;
            weight = before - step_size * mean;
            return;
        }
        const float old_variance = fresh ? 0.0f : variance;
        const float new_mean = old_mean + kMeanRate * (gradient - old_mean);
        const float new_variance = old_variance + kVarianceRate * (gradient * gradient - old_variance);
        weight = shrink * before - step_size * new_mean / (sqrtf(new_variance) + epsilon);
        mean = new_mean;
        variance = new_variance;
    }
};

FEDTD_DECLARE_KERNEL(segment_descent, SegmentDescentArgs);

}  // namespace fedtd
