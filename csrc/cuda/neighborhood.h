// Sums over each node's neighbours, for a warp that holds 32 consecutive nodes. A lane sums a short list alone; the
// whole warp helps with each long one, so that a hub does not hold it up. Both orders are fixed.
#pragma once

#include "common/graph_batch.h"
#include "cuda/reduce.h"

namespace fedtd::FEDTD_TARGET {

// Every lane must call it. A lane whose node is past the end gets 0.
template <class Term>
__device__ auto sum_over_neighbors(const GraphBatch& batch, int64_t node, Term term) {
    constexpr int kShortList = 2 * kWarp;
    using Sum = decltype(term(0));
    const bool real = node < batch.nodes();
    const int32_t begin = real ? batch.offsets[node] : 0, end = real ? batch.offsets[node + 1] : 0;
    const bool is_long = end - begin > kShortList;
    Sum sum = 0;
    for (int32_t edge = begin; edge < end && !is_long; ++edge) sum += term(batch.neighbors[edge]);

    const int lane = threadIdx.x % kWarp;
    for (unsigned waiting = __ballot_sync(kFullWarp, is_long); waiting; waiting &= waiting - 1) {
        const int holder = __ffs(waiting) - 1;
        const int32_t start = __shfl_sync(kFullWarp, begin, holder), stop = __shfl_sync(kFullWarp, end, holder);
        Sum part = 0;
        for (int32_t edge = start + lane; edge < stop; edge += kWarp) part += term(batch.neighbors[edge]);
        part = warp_sum(part);
        if (lane == holder) sum = part;
    }
    return sum;
}

// The bound for a grid-stride loop over nodes that keeps warps whole.
__device__ inline int64_t nodes_in_whole_warps(const GraphBatch& batch) {
    return ceil_div(int64_t{batch.nodes()}, kWarp) * kWarp;
}

}  // namespace fedtd::FEDTD_TARGET
