// What FedTD's and FedTGE's terms share: a loss that holds the gradient of an energy score with respect to the
// features.
//
// That gradient, G * W1^T with G the slope of X * W1, is nodes x features and is never formed. Its squared length is
// the trace of (G^T G)(W1^T W1), and moving X along it moves X * W1 by G (W1^T W1): small square matrices suffice.
#pragma once

#include "common/network/learner.h"
#include "common/network/softmax.h"

namespace fedtd::FEDTD_TARGET {

// Keeps a pass's probabilities and energies, or the energies' tangents. Those past the last sample, up to whole Lanes,
// become 1.
template <class Run>
FEDTD_PHASE void find_energies(const Team& team, const Pass& pass) {
    const Matrix logits = pass.last_stage().output;
    const int classes = pass.shape->classes(), samples = pass.graph.samples();
    float *probabilities = pass.view->probabilities,
          *to = Run::kTangent ? pass.view->energy_tangents : pass.view->energies;
    const auto is_sample = [=](int row) FEDTD_LAMBDA {
        if (row >= samples) store_uniform(to + row, 1.0f);
        return row < samples;
    };
    if constexpr (Run::kTangent) {
        team.rows(padded(samples), [=](int row) FEDTD_LAMBDA {
            if (!is_sample(row)) return;
            Lanes sum = 0.0f;
            for (int64_t p = at(logits, row), end = p + logits.width; p < end; p += kLanes)
                sum = sum - load(probabilities + p) * load(logits.tangent + p);
            store_uniform(to + row, fold(sum));
        });
    } else {
        const auto keep = [=](int row, const Softmax& softmax) FEDTD_LAMBDA {
            for (int column = 0; column < logits.width; column += kLanes)
                store(probabilities + at(logits, row, column), softmax.probabilities(column));
            store_uniform(to + row, softmax.energy());
        };
        for_softmaxes(team, logits, padded(samples), classes, nullptr, is_sample, keep);
    }
}

// With E and M a sample's own and perturbed energies, and r = E / (E^2 + softening) standing in for 1 / E, its score is
// S = (E - M) r, or unbracketed S = -E - M r. The loss is weight * (|dS/dX|^2 + S^2 / 2), summed over samples.
//
// Plain: the slope of S along minus each energy, whose own slope along the logits is the softmax. Tangent: that
// factor's derivative, to which the slope of S^2 / 2 is added. The way back is linear in what it starts from, so the
// tangents then carry the whole gradient. A lane is a sample here.
template <class Run>
FEDTD_PHASE void find_factors(const Team& team, const Learner& learner, float weight, float softening, bool bracketed) {
    const View &own = *learner.own.view, &other = *learner.perturbed.view;
    const Matrix energies{own.energies, own.energy_tangents, kLanes},
        other_energies{other.energies, other.energy_tangents, kLanes};
    const Matrix factors{own.factors, own.factor_tangents, kLanes},
        other_factors{other.factors, other.factor_tangents, kLanes};
    team.rows(ceil_div(learner.own.graph.samples(), kLanes), [=](int group) FEDTD_LAMBDA {
        const auto e = Run::get(energies, group), m = Run::get(other_energies, group);
        const auto damping = reciprocal(e * e + softening);
        auto r = e * damping;
        const auto r_slope = damping - r * r * 2.0f;
        auto by_clean = bracketed ? (m - e) * r_slope - r : m * r_slope + 1.0f;
        if constexpr (Run::kTangent) {
            const Lanes pull = weight * value_of(bracketed ? (e - m) * r : (e + m * r) * -1.0f);
            // A probability moves by itself times the sum of its logit's tangent and the energy's.
            by_clean.tangent = by_clean.tangent + (pull + e.tangent) * by_clean.value;
            r.tangent = r.tangent + (pull + m.tangent) * r.value;
        }
        put<Run>(factors, group, 0, by_clean);
        put<Run>(other_factors, group, 0, r);
    });
}

template <class Run>
FEDTD_PHASE void scale_probabilities(const Team& team, const Pass& pass) {
    const Matrix logits = pass.last_stage().output;
    const float *probabilities = pass.view->probabilities, *factors = pass.view->factors,
                *tangents = pass.view->factor_tangents;
    float* slopes = Run::plane(pass.last_stage().d_output);
    team.rows(pass.graph.samples(), [=](int row) FEDTD_LAMBDA {
        for (int64_t p = at(logits, row), end = p + logits.width; p < end; p += kLanes) {
            const Lanes factor =
                Run::kTangent ? factors[row] * load(logits.tangent + p) + tangents[row] : Lanes(factors[row]);
            store(slopes + p, factor * load(probabilities + p));
        }
    });
}

// The slopes of both passes' logits.
template <class Run>
FEDTD_ROUTINE void score_slopes(const Team& team, const Learner& learner, float weight, float softening,
                                bool bracketed) {
    find_energies<Run>(team, learner.own);
    find_energies<Run>(team, learner.perturbed);
    find_factors<Run>(team, learner, weight, softening, bracketed);
    scale_probabilities<Run>(team, learner.own);
    scale_probabilities<Run>(team, learner.perturbed);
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
