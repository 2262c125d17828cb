// One warp for each pair of clients. Its lanes look for 32 of one client's features among the other's, then multiply
// the rows that both hold, a column to a lane. The warps of a block share the other client, which so stays in cache.
#include "common/sparse_gram.h"
#include "cuda/reduce.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsInFlight = 4;

// The whole warp must call it.
__device__ double inner_product(const SparseGramArgs& args, int64_t i, int64_t j) {
    const UpdateMatrix& updates = args.updates;
    const int lane = threadIdx.x % kWarp;
    const float i_scale = args.scale[i], j_scale = args.scale[j];
    const int64_t i_begin = updates.begin(i), j_end = updates.end(j);
    double total = 0;
    for (int64_t first = updates.begin(j); first < j_end; first += kWarp) {
        const int32_t feature = first + lane < j_end ? updates.row_ids[first + lane] : -1;
        const int64_t entry = updates.seek(i, feature);
        const int place = static_cast<int>(entry - i_begin);
        for (unsigned common = __ballot_sync(kFullWarp, updates.holds(i, entry, feature)); common;) {
            const float *of_i[kRowsInFlight], *of_j[kRowsInFlight];
            const int count = __popc(common);
#pragma unroll
            for (int row = 0; row < kRowsInFlight; ++row, common &= common - 1) {
                const int finder = common ? __ffs(common) - 1 : 0;
                of_i[row] = updates.own_row(i_begin + __shfl_sync(kFullWarp, place, finder));
                of_j[row] = updates.own_row(first + finder);
            }
            for (int64_t k = lane; k < updates.width; k += kWarp) {
                float sum = 0;
#pragma unroll
                for (int row = 0; row < kRowsInFlight; ++row) {
                    const float a = row < count ? of_i[row][k] : 0, b = row < count ? of_j[row][k] : 0;
                    sum += (i_scale * a) * (j_scale * b);
                }
                total += sum;
            }
        }
    }
    return warp_sum(total);
}

__global__ void __launch_bounds__(kThreads) multiply_pairs(const __grid_constant__ SparseGramArgs args) {
    const int64_t clients = args.updates.clients;
    const bool symmetric = args.last - args.first == clients;
    for (int64_t pair = grid_thread() / kWarp; pair < args.out.size; pair += grid_threads() / kWarp) {
        const int64_t i = args.first + pair / clients, j = pair % clients;
        if (symmetric && j < i) continue;
        const double product = inner_product(args, i, j);
        if (threadIdx.x % kWarp != 0) continue;
        args.out[pair] += product;
        if (symmetric && j > i) args.out[j * clients + i] += product;
    }
}

}  // namespace

void sparse_gram(const Context& context, const SparseGramArgs& args) {
    launch(context, "sparse_gram", multiply_pairs, {blocks_for(args.out.size, kThreads / kWarp), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
