// One client's features X, and the two products in which they appear: X * W1 and X^T * G.
#pragma once

#include "common/network/binary.h"
#include "common/network/low_rank.h"

namespace fedtd::FEDTD_TARGET {

// The rows of W1 that take steps.
struct MovingRows {
    const int* order;  // null: all
    int count;

    FEDTD_DEVICE int operator[](int place) const { return order ? order[place] : place; }
};

// Entries are numbered from the client's first, which is `first_entry` in the batch's offsets.
struct Inputs {
    int first_node, nodes, features, first_entry, nonzeros, dense_count;
    const int *offsets, *columns;  // `columns` holds rows of the W1 that the client is given
    const float* values;
    const int* dense_nodes;
    const float* dense;

    // By column, for training only: row r of that W1 meets the entries from row_offsets[r] to row_offsets[r + 1].
    int rows;
    const int *row_offsets, *column_nodes, *column_positions;
    const float* column_values;
    BitMatrix bits, transposed_bits;
    LowRank factors;
    const int* row_order;  // null, or as idle_rows.h lists them
    int moving_rows;
    KeptEntries kept_by_row, kept_by_column;

    FEDTD_DEVICE bool has_bits() const { return kUsesTables && bits.words; }
    FEDTD_DEVICE bool has_factors() const { return kUsesFactors && factors.rank; }
    FEDTD_DEVICE bool has_idle_rows() const { return kSkipsIdleRows && row_order; }
    FEDTD_DEVICE MovingRows moving() const {
        return has_idle_rows() ? MovingRows{row_order, moving_rows} : MovingRows{nullptr, rows};
    }
};

// In cpu/flags.h.
void flag_entries(const Team& team, Key key, float rate, int count, const int* positions, const FeatureBuffers& to);

// x becomes itself with a share `rate` of its entries zeroed and the others times `scale`. It may lie in `buffers`.
//
// With Flagged, the sparse entries stay as they are and get a flag each, by which products pass over the dropped ones.
// That cannot be thinned again.
template <bool Flagged = false>
FEDTD_PHASE void thin(const Team& team, Inputs& inputs, const FeatureBuffers& buffers, Key key, float rate,
                      float scale) {
    if (rate == 0) return;
    const Inputs x = inputs;
    const FeatureBuffers to = buffers;
    const Key sparse_key = derive(key, 0), dense_key = derive(key, 1);
    const auto factor = [=](Key stream, int64_t entry) FEDTD_LAMBDA {
        return uniform(stream, static_cast<uint32_t>(entry)) >= rate ? scale : 0.0f;
    };
    if constexpr (Flagged) {
        flag_entries(team, sparse_key, rate, x.nonzeros, x.column_positions, to);
    } else {
        team.each(x.nonzeros, [=](int64_t p) FEDTD_LAMBDA { to.by_row[p] = x.values[p] * factor(sparse_key, p); });
        team.each(x.column_values ? x.nonzeros : 0, [=](int64_t p) FEDTD_LAMBDA {
            to.by_column[p] = x.column_values[p] * factor(sparse_key, x.column_positions[p]);
        });
    }
    team.each(int64_t{x.dense_count} * x.features,
              [=](int64_t p) FEDTD_LAMBDA { to.dense[p] = x.dense[p] * factor(dense_key, p); });
    team.update([&]() FEDTD_LAMBDA {
        if constexpr (Flagged) {
            inputs.kept_by_row = {buffers.by_row, scale}, inputs.kept_by_column = {buffers.by_column, scale};
        } else {
            inputs.values = buffers.by_row;
            inputs.column_values = inputs.column_values ? buffers.by_column : nullptr;
        }
        inputs.dense = buffers.dense;
        inputs.bits.words = nullptr, inputs.factors.rank = 0;
    });
}

// What the next two capture of `Inputs`.
struct DenseRows {
    const float* dense;
    const int* dense_nodes;
    int dense_count, features, first_node;

    FEDTD_DEVICE explicit DenseRows(const Inputs& x)
        : dense(x.dense),
          dense_nodes(x.dense_nodes),
          dense_count(x.dense_count),
          features(x.features),
          first_node(x.first_node) {}
};

FEDTD_PHASE void add_dense_projection(const Team& team, const Inputs& inputs, const float* weights, int width,
                                      float* out) {
    if (inputs.has_factors()) return add_low_rank_projection(team, inputs.factors, weights, width, out);
    const DenseRows x(inputs);
    multiply_rows(
        team, Factor{x.dense, x.dense_count, x.features, 1}, width, 0, x.features,
        [=](int feature) FEDTD_LAMBDA { return weights + int64_t{feature} * width; },
        [=](int row, int column, Lanes sum)
            FEDTD_LAMBDA { add_to(out + int64_t{x.dense_nodes[row] - x.first_node} * width + column, sum); });
}

// A band reads a few floats of many long rows. So on a CPU few rows go at a time, and their next lines are fetched
// early.
FEDTD_PHASE void add_dense_gradient(const Team& team, const Inputs& inputs, const float* slopes, int width,
                                    float* gradient) {
    if (inputs.has_factors()) return add_low_rank_gradient(team, inputs.factors, slopes, width, gradient);
    constexpr int kAhead = 2 * kLanes;
    const DenseRows x(inputs);
    for (int begin = 0, end; begin < x.dense_count; begin = end) {
        end = x.dense_count - begin < kDenseRowsAtOnce ? x.dense_count : begin + kDenseRowsAtOnce;
        const auto multiply = [=](int band, int first, int last, int from, int to, auto emit) FEDTD_LAMBDA {
            const int ahead = band * kTileRows + kAhead < x.features ? band * kTileRows + kAhead : 0;
            multiply_band(
                Factor{x.dense, x.features, 1, x.features}, band, last, from, to,
                [=](int row) FEDTD_LAMBDA {
                    prefetch(x.dense + int64_t{row} * x.features + ahead);
                    return slopes + int64_t{x.dense_nodes[row] - x.first_node} * width;
                },
                emit, first);
        };
        for_bands(team, x.features, width, begin, end, multiply, [=](int feature, int column, Lanes sum) FEDTD_LAMBDA {
            add_to(gradient + int64_t{feature} * width + column, sum);
        });
    }
}

// emit(place in the result, X * weights) over the sparse entries, with value(p) standing for entry p.
template <class Value, class Emit>
FEDTD_DEVICE void project_sparse(const Team& team, const Inputs& x, const float* weights, int width, Value value,
                                 Emit emit) {
    // A GPU would keep a captured copy of all of `x` on the stack.
    const int *offsets = x.offsets, *rows = x.columns, first = x.first_entry;
    const KeptEntries kept = x.kept_by_row;
    const auto length = [=](int node) FEDTD_LAMBDA { return offsets[node + 1] - offsets[node]; };
    for_sums(team, x.nodes, width, x.nonzeros, length, [=](int node, auto columns) FEDTD_LAMBDA {
        columns.sum_kept_rows(
            offsets[node] - first, offsets[node + 1] - first, kept,
            [=](auto p) FEDTD_LAMBDA {
                return Summand<decltype(value(p))>{value(p), weights + int64_t{rows[p]} * columns.width};
            },
            [=](int column, auto sum) FEDTD_LAMBDA { emit(int64_t{node} * columns.width + column, sum); });
    });
}

// emit(place in W1, X^T * G) over the sparse entries, where entry p, by column, meets the G that is slopes(p).
template <bool EmptyRowsToo, class Slopes, class Emit>
FEDTD_DEVICE void project_sparse_back(const Team& team, const Inputs& x, Slopes slopes, int width, Emit emit) {
    const int *offsets = x.row_offsets, *nodes = x.column_nodes, first = x.first_entry;
    const float* values = x.column_values;
    const KeptEntries kept = x.kept_by_column;
    const MovingRows moving = x.moving();
    const auto length = [=](int place) FEDTD_LAMBDA { return offsets[moving[place] + 1] - offsets[moving[place]]; };
    for_sums(team, moving.count, width, x.nodes, length, [=](int place, auto columns) FEDTD_LAMBDA {
        const int row = moving[place];
        const int begin = offsets[row] - first, end = offsets[row + 1] - first;
        if (!EmptyRowsToo && begin == end) return;
        columns.sum_kept_rows(
            begin, end, kept,
            [=](auto p) FEDTD_LAMBDA { return Summand<>{values[p], slopes(p) + int64_t{nodes[p]} * columns.width}; },
            [=](int column, Strip sum) FEDTD_LAMBDA { emit(int64_t{row} * columns.width + column, sum); });
    });
}

FEDTD_PHASE void sparse_projection(const Team& team, const Inputs& inputs, const float* weights, int width,
                                   float* out) {
    project_sparse(
        team, inputs, weights, width, [values = inputs.values](auto p) FEDTD_LAMBDA { return values[p]; },
        [=](int64_t place, Strip sum) FEDTD_LAMBDA { store_strip(out + place, sum); });
}

// out = X * weights
FEDTD_DEVICE void project(const Team& team, const Inputs& x, const float* weights, int width, float* out) {
    if (x.dense_count == x.nodes) return multiply(team, x.dense, x.nodes, x.features, weights, x.features, width, out);
    if (x.has_bits()) {
        fill_zeros(team, out, int64_t{x.nodes} * width);
        add_binary_product(team, x.bits, weights, width, out);
    } else {
        sparse_projection(team, x, weights, width, out);
    }
    if (x.dense_count) add_dense_projection(team, x, weights, width, out);
}

FEDTD_PHASE void sparse_projection_back(const Team& team, const Inputs& inputs, const float* slopes, int width,
                                        float* gradient) {
    project_sparse_back<false>(
        team, inputs, [=](int) FEDTD_LAMBDA { return slopes; }, width,
        [=](int64_t place, Strip sum)
            FEDTD_LAMBDA { store_strip(gradient + place, load_strip(gradient + place) + sum); });
}

// gradient += X^T * slopes
FEDTD_ROUTINE void project_back(const Team& team, const Inputs& x, const float* slopes, int width, float* gradient) {
    if (x.has_bits()) {
        add_binary_product(team, x.transposed_bits, slopes, width, gradient);
    } else if (x.nonzeros) {
        sparse_projection_back(team, x, slopes, width, gradient);
    }
    add_dense_gradient(team, x, slopes, width, gradient);
}

}  // namespace fedtd::FEDTD_TARGET
