// Dense products in which each segment of rows, a client's, has a matrix of its own. All arrays are row-major.
//
//     segment_matmul:  out[rows of k] = x[rows of k] * weights[k]        weights[k] is depth x width, or transposed
//     segment_outer:   out[k] = left[rows of k]^T * right[rows of k]     which is the other's gradient in its weights
//
// Each costs rows x depth x width. One thread sums each output, in a fixed order, so company changes no bit.
#pragma once

#include "common/kernel.h"

namespace fedtd {

// Segment k has the rows ptr[k] to ptr[k + 1] - 1, and may have none.
struct Segments {
    Span<const int64_t> ptr;

    FEDTD_INLINE int64_t count() const { return ptr.size - 1; }

    FEDTD_INLINE int64_t owner(int64_t row) const {
        int64_t low = 0, high = count();
        while (high - low > 1) {
            const int64_t middle = (low + high) / 2;
            (ptr[middle] <= row ? low : high) = middle;
        }
        return low;
    }
};

struct SegmentMatmulArgs {
    Segments segments;
    Span<const float> x, weights;
    int64_t depth, width;
    bool transposed;
    Span<float> out;
};

// An empty `left` stands for a column of ones, which makes this the sum of each segment's rows.
struct SegmentOuterArgs {
    Segments segments;
    Span<const float> left, right;
    int64_t depth, width;
    Span<float> out;
};

FEDTD_DECLARE_KERNEL(segment_matmul, SegmentMatmulArgs);
FEDTD_DECLARE_KERNEL(segment_outer, SegmentOuterArgs);

}  // namespace fedtd
