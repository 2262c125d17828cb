// The low corner of the orthonormal two-dimensional DCT-II of each update, laid out row by row as a matrix and padded
// with zeros: out = row_basisᵀ · X · column_basis. Unlike an FFT, it pays only for the coefficients that are kept.
#pragma once

#include "common/update_matrix.h"

namespace fedtd {

struct DctAxis {
    int64_t length;
    int64_t kept;
    Span<const float> basis;  // [length, kept]
};

struct DctArgs {
    UpdateMatrix updates;
    DctAxis rows;
    DctAxis columns;
    int64_t diagonal;             // keeps (r, c) only if r + c ≤ diagonal
    Span<const float> of_shared;  // the result for the shared part alone, or empty without a head
    Span<float> out;              // [clients, row_start(rows.kept)]

    FEDTD_INLINE int64_t row_length(int64_t row) const {
        return diagonal - row + 1 < columns.kept ? diagonal - row + 1 : columns.kept;
    }
    // Rows are whole up to the diagonal, then each is one shorter than the last.
    FEDTD_INLINE int64_t row_start(int64_t row) const {
        const int64_t last_whole = diagonal + 1 - columns.kept, cut = row - 1 > last_whole ? row - 1 - last_whole : 0;
        return row * columns.kept - cut * (cut + 1) / 2;
    }
};

// CPU only: a GPU has cuBLAS.
FEDTD_DECLARE_KERNEL(dct, DctArgs);

}  // namespace fedtd
