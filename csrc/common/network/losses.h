// The slopes of the losses with respect to the logits, where a backward pass starts.
#pragma once

#include "common/network/dual.h"

namespace fedtd::FEDTD_TARGET {

// The values of data.Role.
constexpr uint8_t kTrainRole = 1, kValidationRole = 2;

template <class Run>
class Softmax {
public:
    using Number = typename Run::Number;

    FEDTD_DEVICE Softmax(const Matrix& logits, int node, int classes)
        : logits_(logits), node_(node), classes_(classes) {
        constexpr float kLowest = -3e38f;
        peak_ = kLowest;
        for (int column = 0; column < logits.width; column += kLanes)
            peak_ = larger(peak_, where_positive(unpadded(column, classes), Plain::get(logits, node, column), kLowest));
        peak_ = largest_lane(peak_);
        total_ = first_ = power(0);
        for (int column = kLanes; column < logits.width; column += kLanes) total_ = total_ + power(column);
        total_ = fold(total_);
        inverse_total_ = reciprocal(total_);
    }

    FEDTD_DEVICE Number probabilities(int column) const { return (column ? power(column) : first_) * inverse_total_; }
    FEDTD_DEVICE Number energy() const { return (logarithm_of_uniform(total_) + peak_) * -1.0f; }

private:
    FEDTD_DEVICE Number power(int column) const {
        const Lanes real = unpadded(column, classes_);
        return exponential((Run::get(logits_, node_, column) - peak_) * real) * real;
    }

    const Matrix& logits_;
    int node_, classes_;
    Lanes peak_;
    Number first_, total_, inverse_total_;
};

// Mean cross-entropy over the training nodes. `weight` is one over their number, or 0 to leave this loss out.
struct Supervision {
    const int* labels;
    const uint8_t* roles;
    float weight;
    const float* offsets;  // null, or one per class, added to the logits; start_shift() ignores them

    FEDTD_DEVICE bool covers(int node) const { return weight != 0 && (roles[node] & kTrainRole); }
    FEDTD_DEVICE Lanes slope(int node, int column, Lanes probabilities) const {
        const Lanes distance = lane_numbers() + static_cast<float>(column) - static_cast<float>(labels[node]);
        return weight * (probabilities - where_positive(distance * distance, 0.0f, 1.0f));
    }
};

FEDTD_PHASE void start_cross_entropy(const Team& team, const View& view, int nodes, int classes, Supervision known) {
    const Matrix logits = view.logits, d_logits = view.d_logits;
    team.rows(nodes, [&](int node) FEDTD_LAMBDA {
        if (!known.covers(node)) {
            for (int column = 0; column < logits.width; column += kLanes) put<Plain>(d_logits, node, column, 0.0f);
            return;
        }
        // The shifted logits borrow the slopes' place: each is read for the last time just before it is overwritten.
        for (int column = 0; known.offsets && column < logits.width; column += kLanes)
            put<Plain>(d_logits, node, column, Plain::get(logits, node, column) + load(known.offsets + column));
        const Softmax<Plain> softmax(known.offsets ? d_logits : logits, node, classes);
        for (int column = 0; column < logits.width; column += kLanes)
            put<Plain>(d_logits, node, column, known.slope(node, column, softmax.probabilities(column)));
    });
}

// With E and M a node's own and perturbed energies, and r = E / (E^2 + softening) standing in for 1 / E, its score is
// S = (E - M) r, or unbracketed S = -E - M r. The loss is weight * (|dS/dX|^2 + S^2 / 2), summed over nodes.
struct Shift {
    float weight, softening;
    bool bracketed;
};

// Plain: the slope of the sum of S. Tangent: that slope's derivative, to which the slopes of S^2 / 2 and of the
// cross-entropy are added. The way back is linear in what it starts from, so the tangents then carry the whole
// gradient.
template <class Run>
FEDTD_PHASE void start_shift(const Team& team, const View& own, const View& perturbed, int nodes, int classes,
                             Shift shift, Supervision known) {
    const Matrix logits = own.logits, other_logits = perturbed.logits;
    const Matrix d_logits = own.d_logits, d_other_logits = perturbed.d_logits;
    team.rows(nodes, [&](int node) FEDTD_LAMBDA {
        const Softmax<Run> clean(logits, node, classes), shaken(other_logits, node, classes);
        const auto e = clean.energy(), m = shaken.energy();
        const auto damping = reciprocal(e * e + shift.softening);
        const auto r = e * damping, r_slope = damping - r * r * 2.0f;
        const auto score = shift.bracketed ? (e - m) * r : (e + m * r) * -1.0f;
        // Both are slopes along minus an energy, whose own slope along the logits is the softmax.
        const auto by_clean = shift.bracketed ? (m - e) * r_slope - r : m * r_slope + 1.0f;
        const Lanes pull = shift.weight * value_of(score);
        for (int column = 0; column < logits.width; column += kLanes) {
            const auto probabilities = clean.probabilities(column);
            auto slope = by_clean * probabilities, other_slope = r * shaken.probabilities(column);
            if constexpr (Run::kTangent) {
                slope.tangent = slope.tangent + pull * slope.value;
                other_slope.tangent = other_slope.tangent + pull * other_slope.value;
                if (known.covers(node)) slope.tangent = slope.tangent + known.slope(node, column, probabilities.value);
            }
            put<Run>(d_logits, node, column, slope);
            put<Run>(d_other_logits, node, column, other_slope);
        }
    });
}

}  // namespace fedtd::FEDTD_TARGET
