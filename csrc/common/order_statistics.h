// What defenses read from the sorted rows or columns of a dense matrix. A NaN sorts beyond the infinity of its sign.
//
// CPU only: a GPU has torch's sort.
#pragma once

#include "common/kernel.h"

namespace fedtd {

// The columns from `start` up to `start + count` of a matrix.
struct ColumnRun {
    Span<const float> values;  // [rows, stride]
    int64_t rows, stride, start, count;

    FEDTD_INLINE const float* row(int64_t index) const { return values.data + index * stride + start; }
};

// Each row's values of the given ranks, and on request its moments. It costs a few passes over the row.
struct RowRanksArgs {
    ColumnRun matrix;
    Span<const int64_t> ranks;  // ascending, from 0 for the least
    Span<float> out;            // [rows, ranks]
    Span<double> moments;       // [rows, 3] or empty: the sum, Σ (x − mean)², and how many exceed the mean
};

// Where each row's `count` largest and smallest values lie, ascending. Of equal values the earliest are taken.
struct RowEndsArgs {
    ColumnRun matrix;
    int64_t count;
    Span<int32_t> out;  // [2, rows, count]
};

// out[s, i] = Σ_c Σ_j |x[i, c] − x[j, c]| over slice s of the columns. Equal rows get equal bits.
struct ColumnDistancesArgs {
    ColumnRun matrix;
    Span<double> out;  // [slices, rows]
};

// Each column's mean over the `chosen` rows, without the `dropped` values farthest from their median.
struct ColumnCoresArgs {
    ColumnRun matrix;
    Span<const int64_t> chosen;
    int64_t dropped;
    Span<float> out;  // [count]
};

// Sorts each row in place.
struct SortRowsArgs {
    int64_t width;
    Span<int64_t> keys;  // [rows, width]
};

FEDTD_DECLARE_KERNEL(sort_rows, SortRowsArgs);
FEDTD_DECLARE_KERNEL(row_ranks, RowRanksArgs);
FEDTD_DECLARE_KERNEL(row_ends, RowEndsArgs);
FEDTD_DECLARE_KERNEL(column_distances, ColumnDistancesArgs);
FEDTD_DECLARE_KERNEL(column_cores, ColumnCoresArgs);

}  // namespace fedtd
