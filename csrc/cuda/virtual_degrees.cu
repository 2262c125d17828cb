// One block for each tile on or above the diagonal. Links are counted in shared memory, then added to the degrees of
// both ends. Counts are integers, so the order of the atomic additions does not matter.
#include "common/virtual_degrees.h"
#include "cuda/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

__global__ void count_links(VirtualDegreesArgs args) {
    __shared__ int32_t links[2 * kTile];  // of the tile's rows, then of its columns
    const int64_t clients = args.z.count(), across = ceil_div(clients, kTile);
    const bool keeps_a_count = threadIdx.x < 2 * kTile;
    for (int64_t tile = blockIdx.x; tile < across * across; tile += gridDim.x) {
        const int64_t top = tile / across * kTile, left = tile % across * kTile;
        if (left < top) continue;
        if (keeps_a_count) links[threadIdx.x] = 0;
        float cosine[kTileShare][kTileShare] = {};
        multiply_tile(TileOfRows{args.z, args.depth, top}, TileOfRows{args.z, args.depth, left}, 0, args.depth, cosine);
        int32_t of_row[kTileShare] = {}, of_column[kTileShare] = {};
        for_each_share([&](int i, int j) {
            const int64_t m = top + tile_row(i), n = left + tile_column(j);
            if (m >= n || n >= clients) return;
            const bool link = linked(cosine[i][j], args.homophily[m] - args.homophily[n], args.tau);
            of_row[i] += link;
            of_column[j] += link;
        });
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kTileShare; ++i) {
            if (of_row[i]) atomicAdd(&links[tile_row(i)], of_row[i]);
            if (of_column[i]) atomicAdd(&links[kTile + tile_column(i)], of_column[i]);
        }
        __syncthreads();
        if (keeps_a_count && links[threadIdx.x]) {
            atomicAdd(&args.out[(threadIdx.x < kTile ? top : left) + threadIdx.x % kTile], links[threadIdx.x]);
        }
    }
}

}  // namespace

void virtual_degrees(const Context& context, const VirtualDegreesArgs& args) {
    const int64_t across = ceil_div(args.z.count(), kTile);
    launch(context, "virtual_degrees", count_links, {blocks_for(across * across, 1), kTileThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
