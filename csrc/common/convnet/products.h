// The CNN's matrix products: single numbers on the left, Lanes on the right. Rows come in whole bands here, so that,
// unlike in network/products.h, one pointer with fixed offsets serves a band, and a tile can fill the registers.
#pragma once

#include "common/convnet/args.h"
#include "common/network/dual.h"

namespace fedtd::FEDTD_TARGET::cnn {

using namespace convnet;

FEDTD_INLINE constexpr int at_most(int count, int limit) { return count < limit ? count : limit; }

struct Product {
    const float* left;
    int64_t row_step, left_step;
    const float* right;
    int64_t right_step;
    int depth;
};

// emit(row, column, sum) for Rows x Width Lanes from `column` on. `each_term` may prefetch.
template <int Rows, int Width, class EachTerm, class Emit>
FEDTD_DEVICE void multiply_tile(const Product& product, int column, EachTerm each_term, Emit emit) {
    Lanes sums[Rows * Width];
    FEDTD_UNROLL_TILE for (int i = 0; i < Rows * Width; ++i) sums[i] = 0.0f;
    const float *left = product.left, *right = product.right + column;
    FEDTD_NO_UNROLL for (int k = product.depth; k > 0; --k, left += product.left_step, right += product.right_step) {
        each_term();
        FEDTD_UNROLL_TILE for (int i = 0; i < Rows * Width; ++i) {
            sums[i] = sums[i] + left[i / Width * product.row_step] * load(right + i % Width * kLanes);
        }
    }
    FEDTD_UNROLL_TILE for (int i = 0; i < Rows * Width; ++i) emit(i / Width, column + i % Width * kLanes, sums[i]);
}

// At each point, `Rows` rows of left (with these steps to the next point, row and term) times `depth` Lanes of right.
template <int Rows, int PointStep, int RowStep, int DepthStep>
FEDTD_ROUTINE void multiply_points(const Team& team, const float* left, const float* right, int right_step, int depth,
                                   float* out) {
    constexpr int kRows = kAccumulators >= 25 ? (Rows % 25 ? 20 : 25) : kAccumulators >= 5 ? 5 : 2;
    static_assert(Rows % kRows == 0);
    team.rows(kPoints * (Rows / kRows), [=](int task) FEDTD_LAMBDA {
        const int point = task / (Rows / kRows), first = task % (Rows / kRows) * kRows;
        float* band = out + (point * (Rows + 1) + first) * kLanes;
        multiply_tile<kRows, 1>(
            {left + point * PointStep + first * RowStep, RowStep, DepthStep, right + point * right_step, kLanes, depth},
            0, []() FEDTD_LAMBDA {}, [=](int row, int, Lanes sum) FEDTD_LAMBDA { store(band + row * kLanes, sum); });
    });
}

// The steps between the points of what multiply_points() writes, and of one tile's factors.
constexpr int kFirstStep = (kFirstMaps + 1) * kLanes, kSecondStep = (kSecondMaps + 1) * kLanes;

// A dense layer's tile. Its rows divide every number of units but the classes.
constexpr int kBandRows = kAccumulators >= 5 ? 5 : 2, kBandLanes = kAccumulators >= 20 ? 4 : 1;

// emit(row, column, sum) for up to kBandRows of `rows`, and the columns from `column` to `width`.
template <int Width = kBandLanes, class EachTerm, class Emit>
FEDTD_DEVICE void multiply_band(Product product, int rows, int column, int width, EachTerm each_term, Emit emit) {
    for (; rows >= kBandRows && column + Width * kLanes <= width; column += Width * kLanes)
        multiply_tile<kBandRows, Width>(product, column, each_term, emit);
    if constexpr (Width > 1) {
        multiply_band<Width / 2>(product, rows, column, width, each_term, emit);
    } else if (rows < kBandRows) {
        for (int row = 0; row < rows; ++row, product.left += product.row_step) {
            for (column = 0; column < width; column += kLanes)
                multiply_tile<1, 1>(product, column, each_term,
                                    [&](int, int at, Lanes sum) FEDTD_LAMBDA { emit(row, at, sum); });
        }
    }
}

// A dense layer's job is some bands of its rows, for one client and up to kPanel samples.
constexpr int kPanel = 4 * kLanes;

struct DenseJob {
    static constexpr int kRows = kBandRows * kTasksPerJob;
    int client, first_row, bands, first_sample, samples;

    static int count(const Plan& plan, int rows, int padded) {
        return plan.clients * ceil_div(padded, kPanel) * ceil_div(rows, kRows);
    }

    FEDTD_DEVICE DenseJob(int job, int rows, int padded) {
        const int parts = ceil_div(rows, kRows), panels = ceil_div(padded, kPanel);
        client = job / parts / panels;
        first_row = job % parts * kRows, bands = at_most(ceil_div(rows - first_row, kBandRows), kTasksPerJob);
        first_sample = job / parts % panels * kPanel, samples = at_most(padded - first_sample, kPanel);
    }
};

}  // namespace fedtd::FEDTD_TARGET::cnn
