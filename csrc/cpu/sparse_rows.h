// A row of a sparse product stays in registers while its entries' rows of the dense matrix stream past.
#pragma once

#include "common/sparse_products.h"
#include "cpu/strips.h"

namespace fedtd::FEDTD_TARGET {

// The rows `first` to `last` - 1 of matrix * dense, written from `out` on. `bias` may be null.
inline void multiply_sparse_rows(const CsrMatrix& matrix, int64_t first, int64_t last, const float* dense,
                                 int64_t width, const float* bias, bool relu, float* out) {
    const int64_t* offsets = matrix.pattern.rows.ptr.data;
    const int32_t* columns = matrix.pattern.columns.data;
    const float* values = matrix.values.data;
    each_strip(width, [=](auto start, int64_t column) {
        if (bias) start.add(1, bias + column);
        const float* strip = dense + column;
        for (int64_t row = first; row < last; ++row) {
            auto sum = start;
            for (int64_t p = offsets[row], end = offsets[row + 1]; p < end; ++p)
                sum.add(values[p], strip + columns[p] * width);
            if (relu) sum.rectify();
            sum.store(out + (row - first) * width + column);
        }
    });
}

}  // namespace fedtd::FEDTD_TARGET
