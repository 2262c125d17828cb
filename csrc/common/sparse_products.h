// Products with a CSR matrix, whose columns may come in any order and repeat. Each costs entries x width.
//
//     sparse_product:  out = matrix * dense, and where asked for, plus a bias and through a ReLU
//     pair_products:   out[p] = left[row of p] . right[column of p], which is the other's gradient in the entries
#pragma once

#include "common/segment_products.h"

namespace fedtd {

struct SparsePattern {
    Segments rows;
    Span<const int32_t> columns;
};

struct CsrMatrix {
    SparsePattern pattern;
    Span<const float> values;

    // One entry of its product with `dense`.
    FEDTD_INLINE float times(const float* dense, int64_t width, int64_t row, int64_t column) const {
        float sum = 0;
        for (int64_t p = pattern.rows.ptr[row], end = pattern.rows.ptr[row + 1]; p < end; ++p)
            sum += values[p] * dense[pattern.columns[p] * width + column];
        return sum;
    }
};

// Unless `biases` is empty, the rows of segment k of `clients` gain its row k.
struct SparseProductArgs {
    CsrMatrix matrix;
    Span<const float> dense;
    int64_t width;
    Span<float> out;
    Segments clients = {};
    Span<const float> biases = {};
    bool relu = false;
};

struct PairProductsArgs {
    SparsePattern pattern;
    Span<const float> left, right;
    int64_t width;
    Span<float> out;
};

FEDTD_DECLARE_KERNEL(sparse_product, SparseProductArgs);
FEDTD_DECLARE_KERNEL(pair_products, PairProductsArgs);

}  // namespace fedtd
