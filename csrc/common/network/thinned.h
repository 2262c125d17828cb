// Products with X and with a thinned X together, for less than the two would cost apart.
//
// Sparse products wait on the rows that they fetch, so one fetch serves both. Where X is kept as bits, the thinned
// product is X's less that of the few entries that were dropped.
#pragma once

#include "common/network/inputs.h"

namespace fedtd::FEDTD_TARGET {

// Lists the `places` of each run's dropped entries. The lists of a group of runs lie end to end from the group's start.
FEDTD_PHASE void list_dropped(const Team& team, int runs, const int* offsets, const int* places, const float* values,
                              const DroppedRuns& buffers) {
    const DroppedRuns to = buffers;
    constexpr int kGroup = 256;
    team.each(ceil_div(runs, kGroup), [=](int64_t group) FEDTD_LAMBDA {
        int next = offsets[group * kGroup] - offsets[0];
        for (int64_t run = group * kGroup; run < runs && run < (group + 1) * kGroup; ++run) {
            to.begins[run] = next;
            for (int p = offsets[run] - offsets[0], end = offsets[run + 1] - offsets[0]; p < end; ++p)
                to.places[next] = places[p], next += values[p] < 1;
            to.ends[run] = next;
        }
    });
}

// Each run's row of `out` becomes that of `from`, less the rows of `right` that its dropped entries meet.
FEDTD_PHASE void subtract_dropped(const Team& team, int runs, const DroppedRuns& buffers, const float* right, int width,
                                  const float* from, float* out) {
    const DroppedRuns dropped = buffers;
    for_rows(team, runs, width, [=](int run, Columns columns) FEDTD_LAMBDA {
        const int64_t row = int64_t{run} * columns.width;
        columns.sum_rows(
            dropped.begins[run], dropped.ends[run],
            [=](int p) FEDTD_LAMBDA { return Summand<>{1, right + int64_t{dropped.places[p]} * columns.width}; },
            [=](int column, Strip sum)
                FEDTD_LAMBDA { store_strip(out + row + column, load_strip(from + row + column) - sum); });
    });
}

// Before the two below, whenever X has been thinned anew.
FEDTD_ROUTINE void prepare_pair(const Team& team, const Inputs& x, const Inputs& thinned, const Dropped& dropped) {
    if (!x.has_bits()) return;
    list_dropped(team, x.nodes, x.offsets, x.columns, thinned.values, dropped.by_row);
    list_dropped(team, x.rows, x.row_offsets, x.column_nodes, thinned.column_values, dropped.by_column);
}

FEDTD_PHASE void sparse_pair(const Team& team, const Inputs& x, const Inputs& thinned, const float* weights, int width,
                             float* out, float* thin_out) {
    const float *values = x.values, *thin_values = thinned.values;
    project_sparse(
        team, x, weights, width, [=](int p) FEDTD_LAMBDA { return Pair<float>{values[p], thin_values[p]}; },
        [=](int64_t place, Pair<Strip> sums) FEDTD_LAMBDA {
            store_strip(out + place, sums.first);
            store_strip(thin_out + place, sums.second);
        });
}

FEDTD_ROUTINE void project_pair(const Team& team, const Inputs& x, const Inputs& thinned, const Dropped& dropped,
                                const float* weights, int width, float* out, float* thin_out) {
    if (x.has_bits()) {
        fill_zeros(team, out, int64_t{x.nodes} * width);
        add_binary_product(team, x.bits, weights, width, out);
        subtract_dropped(team, x.nodes, dropped.by_row, weights, width, out, thin_out);
    } else {
        sparse_pair(team, x, thinned, weights, width, out, thin_out);
    }
    if (x.dense_count == 0) return;
    add_dense_projection(team, x, weights, width, out);
    add_dense_projection(team, thinned, weights, width, thin_out);
}

FEDTD_PHASE void sparse_pair_back(const Team& team, const Inputs& x, const Inputs& thinned, const float* slopes,
                                  const float* both, int width, float* gradient) {
    // By arithmetic, because a branch here would be a coin toss. Both lie in the team's workspace.
    const int64_t distance = both - slopes;
    const float* thin_values = thinned.column_values;
    project_sparse_back<false>(
        team, x, [=](int p) FEDTD_LAMBDA { return slopes + (distance & -int64_t{thin_values[p] != 0}); }, width,
        [=](int64_t place, Strip sum)
            FEDTD_LAMBDA { store_strip(gradient + place, load_strip(gradient + place) + sum); });
}

// Each entry of `thinned` must be X's or zero. `both` is the sum of the two slopes.
FEDTD_ROUTINE void project_pair_back(const Team& team, const Inputs& x, const Inputs& thinned, const Dropped& dropped,
                                     const float* slopes, const float* thin_slopes, const float* both, int width,
                                     float* gradient) {
    if (x.has_bits()) {
        add_binary_product(team, x.transposed_bits, both, width, gradient);
        subtract_dropped(team, x.rows, dropped.by_column, thin_slopes, width, gradient, gradient);
    } else {
        sparse_pair_back(team, x, thinned, slopes, both, width, gradient);
    }
    add_dense_gradient(team, x, slopes, width, gradient);
    add_dense_gradient(team, thinned, thin_slopes, width, gradient);
}

}  // namespace fedtd::FEDTD_TARGET
