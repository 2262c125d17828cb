// One block for each run of 32 columns within a feature or the tail. Its warps take the clients in turns of 32: each
// lane looks for one client's row, then the warp adds the rows found, in order. No atomics, so a seed repeats.
#include "common/weighted_sum.h"
#include "cuda/reduce.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

FEDTD_INLINE int64_t head_runs(const UpdateMatrix& updates) {
    return updates.features * ceil_div(updates.width, kWarp);
}
FEDTD_INLINE int64_t runs(const UpdateMatrix& updates) {
    return head_runs(updates) + ceil_div(updates.tail_width, kWarp);
}

__global__ void sum_runs(WeightedSumArgs args) {
    __shared__ double of_warp[kWarps][kWarp];
    const UpdateMatrix updates = args.updates;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const int64_t per_feature = ceil_div(updates.width, kWarp);
    for (int64_t task = blockIdx.x; task < args.sums * runs(updates); task += gridDim.x) {
        const int64_t which = task / runs(updates), run = task % runs(updates);
        const bool in_head = run < head_runs(updates);
        const int64_t feature = in_head ? run / per_feature : updates.features;
        const int64_t offset = (run - feature * per_feature) * kWarp + lane, column = feature * updates.width + offset;
        const int64_t stride = in_head ? updates.width : updates.tail_width;
        const float* values = in_head ? updates.values.data : updates.tail.data;

        double sum = 0, of_shared = 0;
        for (int64_t first = warp * kWarp; first < updates.clients; first += kThreads) {
            const int64_t k = first + lane;
            const double weight = k < updates.clients ? args.weights[which * updates.clients + k] : 0;
            long long row = k;
            bool found = weight != 0;
            if (found && in_head) {
                of_shared += weight * updates.shared_scale[k];
                row = updates.seek(k, feature);
                found = updates.holds(k, row, feature);
            }
            for (unsigned waiting = __ballot_sync(kFullWarp, found); waiting; waiting &= waiting - 1) {
                const int holder = __ffs(waiting) - 1;
                const double its_weight = __shfl_sync(kFullWarp, weight, holder);
                const int64_t its_row = __shfl_sync(kFullWarp, row, holder);
                if (offset < stride) sum += its_weight * values[its_row * stride + offset];
            }
        }
        of_shared = warp_sum(of_shared);
        if (of_shared != 0 && offset < stride) sum += of_shared * updates.shared[column];

        __syncthreads();  // the last task's sums may still be in use
        of_warp[warp][lane] = sum;
        __syncthreads();
        if (warp == 0 && offset < stride) {
            for (int other = 1; other < kWarps; ++other) sum += of_warp[other][lane];
            args.out[which * updates.columns() + column] = sum;
        }
    }
}

}  // namespace

void weighted_sum(const Context& context, const WeightedSumArgs& args) {
    launch(context, "weighted_sum", sum_runs, {blocks_for(args.sums * runs(args.updates), 1), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
