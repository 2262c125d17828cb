// The softmax of one row of logits, plus `offsets` unless those are null, and its energy -log sum exp.
#pragma once

#include "common/network/dual.h"

namespace fedtd::FEDTD_TARGET {

class Softmax {
public:
    FEDTD_DEVICE Softmax(const Matrix& logits, int node, int classes, const float* offsets = nullptr)
        : logits_(logits), offsets_(offsets), node_(node), classes_(classes) {
        constexpr float kLowest = -3e38f;
        peak_ = kLowest;
        for (int column = 0; column < logits.width; column += kLanes)
            peak_ = larger(peak_, where_positive(unpadded(column, classes), logit(column), kLowest));
        peak_ = largest_lane(peak_);
        total_ = first_ = power(0);
        for (int column = kLanes; column < logits.width; column += kLanes) total_ = total_ + power(column);
        total_ = fold(total_);
        inverse_total_ = reciprocal(total_);
    }

    FEDTD_DEVICE Lanes probabilities(int column) const { return (column ? power(column) : first_) * inverse_total_; }
    FEDTD_DEVICE Lanes energy() const { return (logarithm_of_uniform(total_) + peak_) * -1.0f; }

private:
    FEDTD_DEVICE Lanes logit(int column) const {
        const Lanes plain = Plain::get(logits_, node_, column);
        return offsets_ ? plain + load(offsets_ + column) : plain;
    }
    FEDTD_DEVICE Lanes power(int column) const {
        const Lanes real = unpadded(column, classes_);
        return exponential((logit(column) - peak_) * real) * real;
    }

    Matrix logits_;
    const float* offsets_;
    int node_, classes_;
    Lanes peak_;
    Lanes first_, total_, inverse_total_;
};

}  // namespace fedtd::FEDTD_TARGET
