// One client's features X, and the two products in which they appear: X * W1 and X^T * G.
#pragma once

#include "common/network/products.h"

namespace fedtd::FEDTD_TARGET {

// Entries are numbered from the client's first, which is `first_entry` in the batch's offsets.
struct Inputs {
    int first_node, nodes, features, first_entry, nonzeros, dense_count;
    const int *offsets, *columns;  // `columns` holds rows of the W1 that the client is given
    const float* values;
    const int* dense_nodes;
    const float* dense;

    // By column, for training only. Column c belongs to row column_rows[c] of W1, or to row c if that is null.
    int column_count = 0;
    const int *column_rows = nullptr, *column_offsets = nullptr, *column_nodes = nullptr, *column_positions = nullptr;
    const float* column_values = nullptr;
};

FEDTD_DEVICE Inputs inputs_of(const Batch& batch, int features, int64_t client) {
    const int first = batch.ptr[client], nodes = batch.ptr[client + 1] - first;
    const int entry = batch.feature_offsets[first], dense = batch.dense_ptr[client];
    return {first,
            nodes,
            features,
            entry,
            batch.feature_offsets[first + nodes] - entry,
            batch.dense_ptr[client + 1] - dense,
            batch.feature_offsets.data + first,
            batch.columns.data + entry,
            batch.values.data + entry,
            batch.dense_nodes.data + dense,
            batch.dense.data + int64_t{dense} * features};
}

// A client that holds fewer rows of W1 than there are features holds exactly those that it touches.
FEDTD_DEVICE Inputs with_columns(Inputs x, const ColumnIndex& index, int64_t client, int rows) {
    const int first = index.touched_ptr[client];
    x.column_count = index.touched_ptr[client + 1] - first;
    x.column_offsets = index.offsets.data + first;
    x.column_nodes = index.nodes.data + x.first_entry;
    x.column_positions = index.positions.data + x.first_entry;
    x.column_values = index.values.data + x.first_entry;
    if (rows == x.features) {
        x.column_rows = index.touched.data + first;
    } else {
        x.columns = index.local_columns.data + x.first_entry;
    }
    return x;
}

// X with a share `rate` of its entries zeroed and the others times `scale`. X may already lie in `buffers`.
FEDTD_PHASE Inputs thinned(const Team& team, Inputs x, FeatureBuffers buffers, Key key, float rate, float scale) {
    if (rate == 0) return x;
    const Key sparse_key = derive(key, 0), dense_key = derive(key, 1);
    const auto factor = [=](Key stream, int64_t entry) FEDTD_LAMBDA {
        return uniform(stream, static_cast<uint32_t>(entry)) >= rate ? scale : 0.0f;
    };
    team.each(x.nonzeros, [=](int64_t p) FEDTD_LAMBDA { buffers.by_row[p] = x.values[p] * factor(sparse_key, p); });
    team.each(x.column_values ? x.nonzeros : 0, [=](int64_t p) FEDTD_LAMBDA {
        buffers.by_column[p] = x.column_values[p] * factor(sparse_key, x.column_positions[p]);
    });
    team.each(int64_t{x.dense_count} * x.features,
              [=](int64_t p) FEDTD_LAMBDA { buffers.dense[p] = x.dense[p] * factor(dense_key, p); });
    x.values = buffers.by_row;
    x.column_values = x.column_values ? buffers.by_column : nullptr;
    x.dense = buffers.dense;
    return x;
}

FEDTD_PHASE void add_dense_projection(const Team& team, Inputs x, const float* weights, int width, float* out) {
    team.rows(ceil_div(x.dense_count, kTileRows), [=](int band) FEDTD_LAMBDA {
        multiply_band(
            Factor{x.dense, x.dense_count, x.features, 1}, band, width, 0, x.features,
            [=](int feature) FEDTD_LAMBDA { return weights + int64_t{feature} * width; },
            [=](int row, int column, Lanes sum)
                FEDTD_LAMBDA { add_to(out + int64_t{x.dense_nodes[row] - x.first_node} * width + column, sum); });
    });
}

// A band reads a few floats of many long rows. So few rows go at a time, and their next lines are fetched early.
FEDTD_PHASE void add_dense_gradient(const Team& team, Inputs x, const float* slopes, int width, float* gradient) {
    constexpr int kRowsAtOnce = 96, kAhead = 2 * kLanes;
    for (int begin = 0; begin < x.dense_count; begin += kRowsAtOnce) {
        const int end = x.dense_count - begin < kRowsAtOnce ? x.dense_count : begin + kRowsAtOnce;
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
FEDTD_DEVICE void project_sparse(const Team& team, const Inputs& x, const float* weights, int any_width, Value value,
                                 Emit emit) {
    rows_of_width(team, x.nodes, any_width, [=](int node, int width) FEDTD_LAMBDA {
        sum_rows(
            x.offsets[node] - x.first_entry, x.offsets[node + 1] - x.first_entry, width,
            [=](int p)
                FEDTD_LAMBDA { return Term<decltype(value(p))>{value(p), weights + int64_t{x.columns[p]} * width}; },
            [=](int column, auto sum) FEDTD_LAMBDA { emit(int64_t{node} * width + column, sum); });
    });
}

// gradient += X^T * G over the sparse entries, where entry p, by column, meets the G that is slopes(p).
template <class Slopes>
FEDTD_DEVICE void add_sparse_gradient(const Team& team, const Inputs& x, Slopes slopes, int any_width,
                                      float* gradient) {
    rows_of_width(team, x.column_count, any_width, [=](int c, int width) FEDTD_LAMBDA {
        float* row = gradient + int64_t{x.column_rows ? x.column_rows[c] : c} * width;
        sum_rows(
            x.column_offsets[c] - x.first_entry, x.column_offsets[c + 1] - x.first_entry, width,
            [=](int p)
                FEDTD_LAMBDA { return Term<>{x.column_values[p], slopes(p) + int64_t{x.column_nodes[p]} * width}; },
            [=](int column, Lanes sum) FEDTD_LAMBDA { add_to(row + column, sum); });
    });
}

// out = X * weights
FEDTD_PHASE void project(const Team& team, Inputs x, const float* weights, int width, float* out) {
    project_sparse(
        team, x, weights, width, [=](int p) FEDTD_LAMBDA { return Lanes(x.values[p]); },
        [=](int64_t place, Lanes sum) FEDTD_LAMBDA { store(out + place, sum); });
    if (x.dense_count) add_dense_projection(team, x, weights, width, out);
}

// gradient += X^T * slopes
FEDTD_PHASE void project_back(const Team& team, Inputs x, const float* slopes, int width, float* gradient) {
    add_sparse_gradient(team, x, [=](int) FEDTD_LAMBDA { return slopes; }, width, gradient);
    add_dense_gradient(team, x, slopes, width, gradient);
}

// Sparse products wait on the rows that they fetch. The next two serve X and a thinned X with one fetch per entry.
FEDTD_PHASE void project_pair(const Team& team, Inputs x, Inputs thin, const float* weights, int width, float* out,
                              float* thin_out) {
    project_sparse(
        team, x, weights, width, [=](int p) FEDTD_LAMBDA { return Dual{x.values[p], thin.values[p]}; },
        [=](int64_t place, Dual sums) FEDTD_LAMBDA {
            store(out + place, sums.value);
            store(thin_out + place, sums.tangent);
        });
    if (x.dense_count == 0) return;
    add_dense_projection(team, x, weights, width, out);
    add_dense_projection(team, thin, weights, width, thin_out);
}

// Each entry of `thin` must be X's or zero. `both` is the sum of the two slopes.
FEDTD_PHASE void project_pair_back(const Team& team, Inputs x, Inputs thin, const float* slopes,
                                   const float* thin_slopes, const float* both, int width, float* gradient) {
    // By arithmetic, because a branch here would be a coin toss. Both lie in the team's workspace.
    const int64_t distance = both - slopes;
    add_sparse_gradient(
        team, x, [=](int p) FEDTD_LAMBDA { return slopes + (distance & -int64_t{thin.column_values[p] != 0}); }, width,
        gradient);
    add_dense_gradient(team, x, slopes, width, gradient);
    add_dense_gradient(team, thin, thin_slopes, width, gradient);
}

}  // namespace fedtd::FEDTD_TARGET
