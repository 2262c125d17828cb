// Statistics of each column of the updates: the mean without the `trim` lowest and highest values, which at
// trim = (K − 1) / 2 is the median, or the sum of signs.
//
// Nothing is sorted. The CPU finds the two values that bound the middle bit by bit, by counting the values below a
// trial bound: 32 passes over columns in its cache, with no branch and no store. The middle is then summed in float64.
#pragma once

#include "common/update_matrix.h"

namespace fedtd {

struct ColumnStatisticsArgs {
    UpdateMatrix updates;  // on CUDA, dense only
    int64_t trim;
    Span<float> out;  // [columns]
};

// Turns a float's bits into an integer of the same order, and back. For int32_t or vectors of it.
template <class Bits>
FEDTD_INLINE Bits ordered(Bits bits) {
    return bits ^ ((bits >> 31) & INT32_MAX);
}

// Starting from INT32_MIN, which stands for all bits clear, the bound to try for `bit`.
template <class Key>
FEDTD_INLINE Key trial_bound(Key found, int bit) {
    return found ^ static_cast<int32_t>(uint32_t{1} << bit);
}

// `between` sums the values strictly between the bounds; copies of the bounds themselves fill the rest of the middle.
FEDTD_INLINE float middle_mean(float low, float high, double between, int64_t up_to_low, int64_t from_high,
                               int64_t count, int64_t trim) {
    if (low == high) return low;
    const double at_bounds = double{low} * (up_to_low - trim) + double{high} * (from_high - trim);
    return static_cast<float>((between + at_bounds) / (count - 2 * trim));
}

FEDTD_DECLARE_KERNEL(trimmed_mean, ColumnStatisticsArgs);
FEDTD_DECLARE_KERNEL(sign_votes, ColumnStatisticsArgs);

}  // namespace fedtd
