// Reductions over a warp or a block, in a fixed order, so that they give the same bits on every run. Every thread of
// the warp or block must make the call, and each gets the result. Blocks are one-dimensional and whole warps.
#pragma once

#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {

// `combine` must be commutative, so that both partners of an exchange reach the same value.
template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(kFullWarp, value, distance));
    }
    return value;
}

template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[kWarp];
    value = warp_reduce(value, combine);
    __syncthreads();  // slower threads may still be reading an earlier reduction
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
    return value;
}

template <class T>
__device__ T warp_sum(T value) {
    return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T block_sum(T value) {
    return block_reduce(value, [](T a, T b) { return a + b; });
}

}  // namespace fedtd::FEDTD_TARGET
