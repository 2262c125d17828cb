// The softmax of each row of logits, plus `offsets` unless those are null, and its energy -log sum exp.
#pragma once

#include "common/network/staged.h"

namespace fedtd::FEDTD_TARGET {

// Of one row, as for_softmaxes() gives it.
class Softmax {
public:
    struct Found {
        Lanes peak, first_power, total;
    };

    FEDTD_DEVICE Softmax(const Matrix& logits, int row, int classes, const float* offsets, Found& found)
        : logits_(logits), offsets_(offsets), row_(row), classes_(classes), found_(found) {}

    FEDTD_DEVICE void find_peak() const {
        constexpr float kLowest = -3e38f;
        Lanes peak = kLowest;
        FEDTD_NO_UNROLL for (int column = 0; column < logits_.width; column += kLanes) peak =
            larger(peak, where_positive(unpadded(column, classes_), logit(column), kLowest));
        found_.peak = largest_lane(peak);
    }
    FEDTD_DEVICE void find_powers() const {
        found_.total = found_.first_power = power(0);
        FEDTD_NO_UNROLL for (int column = kLanes; column < logits_.width; column += kLanes) found_.total =
            found_.total + power(column);
    }
    FEDTD_DEVICE void find_total() const { found_.total = fold(found_.total); }

    FEDTD_DEVICE Lanes probabilities(int column) const {
        return (column ? power(column) : found_.first_power) * reciprocal(found_.total);
    }
    FEDTD_DEVICE Lanes energy() const { return (logarithm_of_uniform(found_.total) + found_.peak) * -1.0f; }

private:
    FEDTD_DEVICE Lanes logit(int column) const {
        const Lanes plain = Plain::get(logits_, row_, column);
        return offsets_ ? plain + load(offsets_ + column) : plain;
    }
    FEDTD_DEVICE Lanes power(int column) const {
        const Lanes real = unpadded(column, classes_);
        return exponential((logit(column) - found_.peak) * real) * real;
    }

    Matrix logits_;
    const float* offsets_;
    int row_, classes_;
    Found& found_;
};

// body(row, its Softmax) for the rows for which wanted(row) holds.
template <class Wanted, class Body>
FEDTD_DEVICE void for_softmaxes(const Team& team, Matrix logits, int rows, int classes, const float* offsets,
                                Wanted wanted, Body body) {
    using Found = Softmax::Found;
    const auto of = [=](int row, Found& found) FEDTD_LAMBDA { return Softmax(logits, row, classes, offsets, found); };
    in_stages_if<Found>(
        team, rows, wanted, [=](int row, Found& found) FEDTD_LAMBDA { of(row, found).find_peak(); },
        [=](int row, Found& found) FEDTD_LAMBDA { of(row, found).find_powers(); },
        [=](int row, Found& found) FEDTD_LAMBDA { of(row, found).find_total(); },
        [=](int row, Found& found) FEDTD_LAMBDA { body(row, of(row, found)); });
}

}  // namespace fedtd::FEDTD_TARGET
