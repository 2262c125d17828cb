// The sparse and dense matrix products of which a pass is made. Results go to `emit`, a few columns at a time, so that
// a caller can scale, add or scatter them without another trip through memory. Widths are whole Lanes.
#pragma once

#include "common/network/dual.h"

namespace fedtd::FEDTD_TARGET {

// Two weights give two sums for one reading of the rows.
template <class T>
struct Pair {
    T first, second;
};

FEDTD_DEVICE Pair<Strip> operator*(Pair<float> a, Strip b) { return {a.first * b, a.second * b}; }
FEDTD_DEVICE Pair<Strip> operator*(float a, Pair<Strip> b) { return {a * b.first, a * b.second}; }
FEDTD_DEVICE Pair<Strip> operator+(Pair<Strip> a, Pair<Strip> b) { return {a.first + b.first, a.second + b.second}; }

// For Columns::sum_rows.
template <class Weight = float>
struct Summand {
    Weight weight;
    const float* row;
};

// The left factor of a dense product. Swapping the two steps transposes it.
struct Factor {
    const float* data;
    int rows;
    int64_t row_step, depth_step;
};

template <int Rows, int Width, class Right, class Emit>
FEDTD_DEVICE void multiply_tile(const Factor& left, int first_row, int column, int begin, int end, Right right,
                                Emit emit) {
    const float* rows[Rows];
    Lanes sums[Rows][Width];
    FEDTD_UNROLL for (int r = 0; r < Rows; ++r) {
        // Past the edge, the last row is computed again and not emitted.
        rows[r] = left.data + (first_row + r < left.rows ? first_row + r : left.rows - 1) * left.row_step;
        FEDTD_UNROLL for (int w = 0; w < Width; ++w) sums[r][w] = 0.0f;
    }
    // A turn has six loads in flight already, and with two turns at once a GPU would spill registers.
    FEDTD_NO_UNROLL for (int k = begin; k < end; ++k) {
        const float* other = right(k) + column;
        FEDTD_UNROLL for (int r = 0; r < Rows; ++r) {
            const Lanes factor = rows[r][k * left.depth_step];
            FEDTD_UNROLL for (int w = 0; w < Width; ++w) sums[r][w] = sums[r][w] + factor * load(other + w * kLanes);
        }
    }
    FEDTD_UNROLL for (int r = 0; r < Rows; ++r) {
        if (first_row + r >= left.rows) break;
        FEDTD_UNROLL for (int w = 0; w < Width; ++w) emit(first_row + r, column + w * kLanes, sums[r][w]);
    }
}

// emit(row, column, the sum of left(row, k) * right(k) over k from begin to end), for the Rows rows of one band.
template <int Rows = kTileRows, class Right, class Emit>
FEDTD_DEVICE void multiply_band(const Factor& left, int band, int width, int begin, int end, Right right, Emit emit,
                                int column = 0) {
    FEDTD_NO_UNROLL for (; column + kTileLanes * kLanes <= width; column += kTileLanes * kLanes)
        multiply_tile<Rows, kTileLanes>(left, band * Rows, column, begin, end, right, emit);
    if (kTileLanes > 1 && column < width) multiply_tile<Rows, 1>(left, band * Rows, column, begin, end, right, emit);
}

// The same for all rows, by the whole team.
template <class Right, class Emit>
FEDTD_DEVICE void multiply_rows(const Team& team, Factor left, int width, int begin, int end, Right right, Emit emit) {
    const auto multiply = [=](int band, int first, int last, int from, int to, auto emit_part)
                              FEDTD_LAMBDA { multiply_band(left, band, last, from, to, right, emit_part, first); };
    for_bands(team, left.rows, width, begin, end, multiply, emit);
}

// out (rows x width) becomes left * right, where right is depth x width, plus `addend` unless that is null. The
// addend's rows lie `addend_step` apart: 0 makes it a bias.
FEDTD_PHASE void multiply(const Team& team, const float* left, int rows, int left_width, const float* right, int depth,
                          int width, float* out, const float* addend = nullptr, int addend_step = 0) {
    multiply_rows(
        team, Factor{left, rows, left_width, 1}, width, 0, depth,
        [=](int k) FEDTD_LAMBDA { return right + int64_t{k} * width; },
        [=](int row, int column, Lanes sum) FEDTD_LAMBDA {
            store(out + int64_t{row} * width + column,
                  addend ? load(addend + int64_t{row} * addend_step + column) + sum : sum);
        });
}

// Sums over `rows` rows, kept apart by chunk: chunk c adds to data + c * step.
struct PartialSums {
    float* data;
    int step, chunks, rows;

    FEDTD_DEVICE int begin(int chunk) const { return chunk * (rows / chunks) + chunk * (rows % chunks) / chunks; }
    FEDTD_DEVICE PartialSums from(int offset) const { return {data + offset, step, chunks, rows}; }

    // Adds the chunks up, and leaves them zero for the next use.
    FEDTD_DEVICE Strip take(int64_t offset) const {
        Strip total = 0.0f;
        FEDTD_NO_UNROLL for (int chunk = 0; chunk < chunks; ++chunk) {
            total = total + load_strip(data + chunk * step + offset);
            store_strip(data + chunk * step + offset, 0.0f);
        }
        return total;
    }
};

// sums (columns x width) gains left^T * right, where only the first `columns` of left's `left_width` count.
FEDTD_PHASE void add_transposed_product(const Team& team, const float* left, int left_width, int columns,
                                        const float* right, int width, PartialSums sums) {
    constexpr int kRows = kTileRows > 4 ? 4 : kTileRows;  // there are often few classes
    const int bands = ceil_div(columns, kRows);
    team.rows(sums.chunks * bands, [=](int task) FEDTD_LAMBDA {
        const int chunk = task / bands;
        multiply_band<kRows>(
            Factor{left, columns, 1, left_width}, task % bands, width, sums.begin(chunk), sums.begin(chunk + 1),
            [=](int k) FEDTD_LAMBDA { return right + int64_t{k} * width; },
            [=](int row, int column, Lanes sum)
                FEDTD_LAMBDA { add_to(sums.data + chunk * sums.step + int64_t{row} * width + column, sum); });
    });
}

// sums (1 x width) gains the sum over rows of term(row, column).
template <class Summands>
FEDTD_DEVICE void add_column_sums(const Team& team, int width, PartialSums sums, Summands term) {
    const int groups = width / kLanes;
    team.rows(sums.chunks * groups, [=](int task) FEDTD_LAMBDA {
        const int chunk = task / groups, column = task % groups * kLanes;
        // Two sums, since each addition waits for the one before.
        Lanes even = 0.0f, odd = 0.0f;
        int row = sums.begin(chunk);
        const int end = sums.begin(chunk + 1);
        FEDTD_NO_UNROLL for (; row + 1 < end; row += 2) even = even + term(row, column),
                                                        odd = odd + term(row + 1, column);
        if (row < end) even = even + term(row, column);
        add_to(sums.data + chunk * sums.step + column, even + odd);
    });
}

FEDTD_PHASE void fill_zeros(const Team& team, float* to, int64_t count) {
    for_strips(team, count, [=](int64_t place) FEDTD_LAMBDA { store_strip(to + place, 0.0f); });
}

FEDTD_PHASE void copy_floats(const Team& team, const float* from, float* to, int64_t count) {
    for_strips(team, count, [=](int64_t place) FEDTD_LAMBDA { store_strip(to + place, load_strip(from + place)); });
}

FEDTD_PHASE void add_floats(const Team& team, const float* a, const float* b, float* sum, int64_t count) {
    for_strips(team, count, [=](int64_t place) FEDTD_LAMBDA {
        store_strip(sum + place, load_strip(a + place) + load_strip(b + place));
    });
}

// to (columns x rows) becomes the transpose of from (rows x columns), as far as the first `changed` rows go.
FEDTD_PHASE void transpose(const Team& team, const float* from, int rows, int columns, float* to, int changed) {
    team.cells(changed, columns,
               [=](int row, int column) FEDTD_LAMBDA { to[column * rows + row] = from[row * columns + column]; });
}

// out (width x width) becomes scale * left^T * right.
FEDTD_DEVICE void gram(const Team& team, const float* left, const float* right, int rows, int width, float scale,
                       float* scratch, float* out) {
    const int size = width * width;
    const PartialSums sums{scratch, size, chunk_count(rows, size), rows};
    fill_zeros(team, scratch, sums.chunks * size);
    add_transposed_product(team, left, width, width, right, width, sums);
    for_strips(team, size, [=](int64_t place) FEDTD_LAMBDA { store_strip(out + place, scale * sums.take(place)); });
}

}  // namespace fedtd::FEDTD_TARGET
