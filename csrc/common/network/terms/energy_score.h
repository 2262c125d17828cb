// What FedTD's and FedTGE's terms share: a loss that holds the gradient of an energy score with respect to the
// features.
//
// That gradient, G * W1^T with G the slope of X * W1, is nodes x features and is never formed. Its squared length is
// the trace of (G^T G)(W1^T W1), and moving X along it moves X * W1 by G (W1^T W1): small square matrices suffice.
#pragma once

#include "common/network/learner.h"
#include "common/network/softmax.h"

namespace fedtd::FEDTD_TARGET {

// With E and M a sample's own and perturbed energies, and r = E / (E^2 + softening) standing in for 1 / E, its score is
// S = (E - M) r, or unbracketed S = -E - M r. The loss is weight * (|dS/dX|^2 + S^2 / 2), summed over samples.
//
// Plain: the slope of the sum of S. Tangent: that slope's derivative, to which the slope of S^2 / 2 is added. The way
// back is linear in what it starts from, so the tangents then carry the whole gradient.
template <class Run>
FEDTD_PHASE void score_slopes(const Team& team, const Learner& learner, float weight, float softening, bool bracketed) {
    const Stage &own = learner.own.last_stage(), &perturbed = learner.perturbed.last_stage();
    const Matrix logits = own.output, other_logits = perturbed.output;
    const Matrix d_logits = own.d_output, d_other_logits = perturbed.d_output;
    const int classes = learner.shape().classes();
    team.rows(learner.own.graph.samples(), [=](int row) FEDTD_LAMBDA {
        const Softmax<Run> clean(logits, row, classes), shaken(other_logits, row, classes);
        const auto e = clean.energy(), m = shaken.energy();
        const auto damping = reciprocal(e * e + softening);
        const auto r = e * damping, r_slope = damping - r * r * 2.0f;
        const auto score = bracketed ? (e - m) * r : (e + m * r) * -1.0f;
        // Both are slopes along minus an energy, whose own slope along the logits is the softmax.
        const auto by_clean = bracketed ? (m - e) * r_slope - r : m * r_slope + 1.0f;
        const Lanes pull = weight * value_of(score);
        for (int column = 0; column < logits.width; column += kLanes) {
            auto slope = by_clean * clean.probabilities(column), other_slope = r * shaken.probabilities(column);
            if constexpr (Run::kTangent) {
                slope.tangent = slope.tangent + pull * slope.value;
                other_slope.tangent = other_slope.tangent + pull * other_slope.value;
            }
            put<Run>(d_logits, row, column, slope);
            put<Run>(d_other_logits, row, column, other_slope);
        }
    });
}

// After both forward passes: leaves the slope of the summed score in each one's first d_projected.
FEDTD_DEVICE void find_slopes(const Team& team, const Learner& learner, float softening, bool bracketed) {
    score_slopes<Plain>(team, learner, 0, softening, bracketed);
    backward<Plain>(team, learner.own);
    backward<Plain>(team, learner.perturbed);
}

// The weight of each of the step's samples in their mean.
FEDTD_DEVICE float per_sample(const Learner& learner) {
    const int samples = learner.own.graph.samples();
    return 1.0f / (samples > 0 ? samples : 1);
}

// Given the tangents of both passes' X * W1, leaves the loss's slope in the tangents of their logits' slopes.
FEDTD_DEVICE void follow_tangents(const Team& team, const Learner& learner, float weight, float softening,
                                  bool bracketed) {
    forward<Tangent>(team, learner.own);
    forward<Tangent>(team, learner.perturbed);
    score_slopes<Tangent>(team, learner, weight * per_sample(learner), softening, bracketed);
}

// Each row of `out` becomes, or with `adds` gains, its row of `rows` times a square matrix of W1's width.
FEDTD_DEVICE void times_square(const Team& team, const Learner& learner, const float* rows, int count,
                               const float* square, float* out, bool adds = false) {
    const int width = learner.width;
    multiply(team, rows, count, width, square, width, width, out, adds ? out : nullptr, width);
}

}  // namespace fedtd::FEDTD_TARGET
