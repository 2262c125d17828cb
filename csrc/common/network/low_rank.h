// Products with a client's dense rows where ops/fused/low_rank.py has found them to be L * R^T, for the CPU.
#pragma once

#include "common/network/products.h"

namespace fedtd::FEDTD_TARGET {

struct LowRank {
    int rank;  // 0: the rows have no factors
    int rows, features, first_node;
    const int* nodes;           // of the rows
    const float *left, *right;  // rows x rank, and features x rank
    float* between;             // rank x width, for the result of the first of the two products

    FEDTD_DEVICE int64_t place(int row, int width) const { return int64_t{nodes[row] - first_node} * width; }
};

// `between` becomes the sum over k below `depth` of factor[k]^T * other(k).
template <class Other>
FEDTD_DEVICE void reduce_to_rank(const Team& team, const LowRank& x, const float* factor, int depth, int width,
                                 Other other) {
    constexpr int kAtOnce = 512;  // so that the bands after the first find both sides in cache
    fill_zeros(team, x.between, int64_t{x.rank} * width);
    for (int begin = 0, end; begin < depth; begin = end) {
        end = depth - begin < kAtOnce ? depth : begin + kAtOnce;
        team.rows(ceil_div(x.rank, kTileRows), [=](int band) FEDTD_LAMBDA {
            multiply_band(Factor{factor, x.rank, 1, x.rank}, band, width, begin, end, other,
                          [=](int row, int column, Lanes sum)
                              FEDTD_LAMBDA { add_to(x.between + int64_t{row} * width + column, sum); });
        });
    }
}

FEDTD_PHASE void add_low_rank_projection(const Team& team, const LowRank& factors, const float* weights, int width,
                                         float* out) {
    const LowRank x = factors;
    reduce_to_rank(team, x, x.right, x.features, width,
                   [=](int feature) FEDTD_LAMBDA { return weights + int64_t{feature} * width; });
    team.rows(ceil_div(x.rows, kTileRows), [=](int band) FEDTD_LAMBDA {
        multiply_band(
            Factor{x.left, x.rows, x.rank, 1}, band, width, 0, x.rank,
            [=](int k) FEDTD_LAMBDA { return x.between + int64_t{k} * width; },
            [=](int row, int column, Lanes sum) FEDTD_LAMBDA { add_to(out + x.place(row, width) + column, sum); });
    });
}

FEDTD_PHASE void add_low_rank_gradient(const Team& team, const LowRank& factors, const float* slopes, int width,
                                       float* gradient) {
    const LowRank x = factors;
    reduce_to_rank(team, x, x.left, x.rows, width, [=](int row) FEDTD_LAMBDA { return slopes + x.place(row, width); });
    multiply(team, x.right, x.features, x.rank, x.between, x.rank, width, gradient, gradient, width);
}

}  // namespace fedtd::FEDTD_TARGET
