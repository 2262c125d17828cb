// One client's features X, and the two products in which they appear: X * W1 and X^T * G.
#pragma once

#include "common/network/binary.h"
#include "common/network/low_rank.h"

namespace fedtd::FEDTD_TARGET {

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

    FEDTD_DEVICE bool has_bits() const { return kUsesTables && bits.words; }
    FEDTD_DEVICE bool has_factors() const { return kUsesFactors && factors.rank; }
    FEDTD_DEVICE bool has_idle_rows() const { return kSkipsIdleRows && row_order; }

    // body(row, columns) for the rows of W1 that take steps.
    template <class Body>
    FEDTD_DEVICE void for_moving_rows(const Team& team, int width, Body body) const {
        const int* order = has_idle_rows() ? row_order : nullptr;
        for_rows(team, order ? moving_rows : rows, width,
                 [=](int place, Columns columns) FEDTD_LAMBDA { body(order ? order[place] : place, columns); });
    }
};

// x becomes itself with a share `rate` of its entries zeroed and the others times `scale`. It may lie in `buffers`.
FEDTD_PHASE void thin(const Team& team, Inputs& inputs, const FeatureBuffers& buffers, Key key, float rate,
                      float scale) {
    if (rate == 0) return;
    const Inputs x = inputs;
    const FeatureBuffers to = buffers;
    const Key sparse_key = derive(key, 0), dense_key = derive(key, 1);
    const auto factor = [=](Key stream, int64_t entry) FEDTD_LAMBDA {
        return uniform(stream, static_cast<uint32_t>(entry)) >= rate ? scale : 0.0f;
    };
    team.each(x.nonzeros, [=](int64_t p) FEDTD_LAMBDA { to.by_row[p] = x.values[p] * factor(sparse_key, p); });
    team.each(x.column_values ? x.nonzeros : 0, [=](int64_t p) FEDTD_LAMBDA {
        to.by_column[p] = x.column_values[p] * factor(sparse_key, x.column_positions[p]);
    });
    team.each(int64_t{x.dense_count} * x.features,
              [=](int64_t p) FEDTD_LAMBDA { to.dense[p] = x.dense[p] * factor(dense_key, p); });
    team.update([&]() FEDTD_LAMBDA {
        inputs.values = buffers.by_row;
        inputs.column_values = inputs.column_values ? buffers.by_column : nullptr;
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
    team.rows(ceil_div(x.dense_count, kTileRows), [=](int band) FEDTD_LAMBDA {
        multiply_band(
            Factor{x.dense, x.dense_count, x.features, 1}, band, width, 0, x.features,
            [=](int feature) FEDTD_LAMBDA { return weights + int64_t{feature} * width; },
            [=](int row, int column, Lanes sum)
                FEDTD_LAMBDA { add_to(out + int64_t{x.dense_nodes[row] - x.first_node} * width + column, sum); });
    });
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
        team.rows(ceil_div(x.features, kTileRows), [=](int band) FEDTD_LAMBDA {
            const int ahead = band * kTileRows + kAhead < x.features ? band * kTileRows + kAhead : 0;
            multiply_band(
                Factor{x.dense, x.features, 1, x.features}, band, width, begin, end,
                [=](int row) FEDTD_LAMBDA {
                    prefetch(x.dense + int64_t{row} * x.features + ahead);
                    return slopes + int64_t{x.dense_nodes[row] - x.first_node} * width;
                },
                [=](int feature, int column, Lanes sum)
                    FEDTD_LAMBDA { add_to(gradient + int64_t{feature} * width + column, sum); });
        });
    }
}

// emit(place in the result, X * weights) over the sparse entries, with value(p) standing for entry p.
template <class Value, class Emit>
FEDTD_DEVICE void project_sparse(const Team& team, const Inputs& x, const float* weights, int width, Value value,
                                 Emit emit) {
    // A GPU would keep a captured copy of all of `x` on the stack.
    const int *offsets = x.offsets, *rows = x.columns, first = x.first_entry;
    for_rows(team, x.nodes, width, [=](int node, Columns columns) FEDTD_LAMBDA {
        columns.sum_rows(
            offsets[node] - first, offsets[node + 1] - first,
            [=](int p) FEDTD_LAMBDA {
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
    x.for_moving_rows(team, width, [=](int row, Columns columns) FEDTD_LAMBDA {
        const int begin = offsets[row] - first, end = offsets[row + 1] - first;
        if (!EmptyRowsToo && begin == end) return;
        columns.sum_rows(
            begin, end,
            [=](int p) FEDTD_LAMBDA { return Summand<>{values[p], slopes(p) + int64_t{nodes[p]} * columns.width}; },
            [=](int column, Strip sum) FEDTD_LAMBDA { emit(int64_t{row} * columns.width + column, sum); });
    });
}

FEDTD_PHASE void sparse_projection(const Team& team, const Inputs& inputs, const float* weights, int width,
                                   float* out) {
    project_sparse(
        team, inputs, weights, width, [values = inputs.values](int p) FEDTD_LAMBDA { return values[p]; },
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
