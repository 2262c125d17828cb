// A tile of a matrix product that is never stored: a block makes 64 × 64 outputs, of which each thread holds 4 × 4.
#pragma once

#include "common/gram.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {

constexpr int kTile = 64;
constexpr int kTileShare = 4;
constexpr int kTileSide = kTile / kTileShare;
constexpr int kTileThreads = kTileSide * kTileSide;

// Where in the tile this thread's outputs lie.
__device__ inline int tile_row(int i) { return i * kTileSide + threadIdx.x / kTileSide; }
__device__ inline int tile_column(int j) { return j * kTileSide + threadIdx.x % kTileSide; }

template <class Visit>
__device__ void for_each_share(Visit visit) {
#pragma unroll
    for (int i = 0; i < kTileShare; ++i) {
#pragma unroll
        for (int j = 0; j < kTileShare; ++j) visit(i, j);
    }
}

// sums[i][j] += Σ a(tile_row(i), k) · b(tile_column(j), k) over begin ≤ k < end, in that order. Every thread of the
// block must call it, and a and b must give 0 for rows past their ends.
template <class Operand>
__device__ void multiply_tile(Operand a, Operand b, int64_t begin, int64_t end, float (&sums)[kTileShare][kTileShare]) {
    constexpr int kStep = 16;
    // The padding spreads a warp's transposing stores over all banks.
    __shared__ float a_part[kStep][kTile + 2], b_part[kStep][kTile + 2];
    for (int64_t first = begin; first < end; first += kStep) {
        __syncthreads();  // the last step's values may still be in use
        for (int item = threadIdx.x; item < kStep * kTile; item += kTileThreads) {
            const int k = item % kStep, row = item / kStep;
            a_part[k][row] = first + k < end ? a(row, first + k) : 0;
            b_part[k][row] = first + k < end ? b(row, first + k) : 0;
        }
        __syncthreads();
#pragma unroll
        for (int k = 0; k < kStep; ++k) {
            for_each_share([&](int i, int j) { sums[i][j] += a_part[k][tile_row(i)] * b_part[k][tile_column(j)]; });
        }
    }
}

// An operand of multiply_tile: the rows from `first` on.
struct TileOfRows {
    ScaledRows rows;
    int64_t depth;
    int64_t first;

    __device__ float operator()(int row, int64_t k) const {
        return first + row < rows.count() ? rows.scale[first + row] * rows.values[(first + row) * depth + k] : 0;
    }
};

}  // namespace fedtd::FEDTD_TARGET
