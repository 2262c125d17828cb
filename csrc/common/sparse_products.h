// Products with a CSR matrix, whose columns may come in any order and repeat. Each costs entries x width.
//
//     sparse_product:  out = matrix * dense
//     pair_products:   out[p] = left[row of p] . right[column of p], which is the other's gradient in the entries
#pragma once

#include "common/segment_products.h"

namespace fedtd {

struct SparsePattern {
    Segments rows;
    Span<const int32_t> columns;
};

struct SparseProductArgs {
    SparsePattern pattern;
    Span<const float> values, dense;
    int64_t width;
    Span<float> out;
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
