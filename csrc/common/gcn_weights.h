// A GCN's matrix from the weights of its edges, and the gradient in those weights. The cost is that of the entries.
//
// Entry p, in row r and column c, is w * s[r] * s[c]. Its weight w is weights[edge_of[p]], or 1 for a loop, whose
// number is past the last edge's. s[r] is the reciprocal root of row r's sum of weights.
#pragma once

#include <cmath>

#include "common/sparse_products.h"

namespace fedtd {

// Each phase runs for every row, and ends before the next begins.
struct GcnWeightsArgs {
    SparsePattern pattern;
    Span<const int32_t> edge_of;
    Span<const float> weights;
    Span<float> scales, entries;
    // For the backward pass, which reads `scales` and `entries`. `by_column` lists the entries of each column.
    SparsePattern by_column;
    Span<const float> entry_gradient;
    Span<float> weight_gradient;

    FEDTD_INLINE int phases() const { return entry_gradient.empty() ? 2 : 1; }

    FEDTD_INLINE void run(int phase, int64_t row) const {
        const int64_t begin = pattern.rows.ptr[row], end = pattern.rows.ptr[row + 1];
        if (!entry_gradient.empty()) return differentiate(row, begin, end);
        if (phase == 0) {
            float degree = 0;
            for (int64_t p = begin; p < end; ++p)
                degree += entries[p] = edge_of[p] < weights.size ? weights[edge_of[p]] : 1;
            scales[row] = 1 / sqrtf(degree);
        } else {
            for (int64_t p = begin; p < end; ++p) entries[p] *= scales[row] * scales[pattern.columns[p]];
        }
    }

    FEDTD_INLINE void differentiate(int64_t row, int64_t begin, int64_t end) const {
        float through_scale = 0;
        for (int64_t p = begin; p < end; ++p) through_scale += entry_gradient[p] * entries[p];
        for (int64_t q = by_column.rows.ptr[row], last = by_column.rows.ptr[row + 1]; q < last; ++q)
            through_scale += entry_gradient[by_column.columns[q]] * entries[by_column.columns[q]];
        const float scale = scales[row], through_degree = -0.5f * scale * scale * through_scale;
        for (int64_t p = begin; p < end; ++p) {
            if (edge_of[p] < weight_gradient.size)
                weight_gradient[edge_of[p]] = entry_gradient[p] * scale * scales[pattern.columns[p]] + through_degree;
        }
    }
};

FEDTD_DECLARE_KERNEL(gcn_weights, GcnWeightsArgs);

}  // namespace fedtd
