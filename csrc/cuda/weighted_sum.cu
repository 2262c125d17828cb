// A block sums a tile of 32 strips over a slice of the clients. A strip is up to 32 columns of one feature or of the
// tail. Each thread searches one client's rows once for the whole tile. Then each warp lists the holders of a strip and
// adds their rows in order, with many loads in flight. No atomics, so a seed repeats.
#include "common/weighted_sum.h"
#include "cuda/reduce.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStrips = 32;  // one for each bit of a mask
constexpr int kLoadsInFlight = 8;

FEDTD_INLINE int64_t head_tiles(const UpdateMatrix& updates) {
    return ceil_div(updates.features, kStrips) * ceil_div(updates.width, kWarp);
}
FEDTD_INLINE int64_t tiles(const UpdateMatrix& updates) {
    return head_tiles(updates) + ceil_div(updates.tail_width, kStrips * kWarp);
}

struct Tile {
    bool in_head;
    int64_t feature;  // of the first strip
    int64_t offset;   // of the first strip, within its feature or the tail

    __device__ Tile(const UpdateMatrix& updates, int64_t number) : in_head(number < head_tiles(updates)) {
        const int64_t per_feature = ceil_div(updates.width, kWarp);
        feature = in_head ? number / per_feature * kStrips : updates.features;
        offset = in_head ? number % per_feature * kWarp : (number - head_tiles(updates)) * kStrips * kWarp;
    }

    // -1 past the matrix's edge.
    __device__ int64_t column(const UpdateMatrix& updates, int strip, int lane) const {
        if (in_head) {
            const bool exists = feature + strip < updates.features && offset + lane < updates.width;
            return exists ? (feature + strip) * updates.width + offset + lane : -1;
        }
        const int64_t place = offset + strip * kWarp + lane;
        return place < updates.tail_width ? updates.head_width() + place : -1;
    }
};

// One client for each thread of the block.
struct Clients {
    double weights[kThreads];
    int64_t starts[kThreads];  // of its values in the first strip that it holds
    unsigned strips[kThreads];
};

__device__ void look_up(const UpdateMatrix& updates, const Tile& tile, int64_t k, double weight, Clients& clients) {
    unsigned strips = 0;
    int64_t start = 0;
    if (weight != 0 && tile.in_head) {
        const int64_t first = updates.seek(k, tile.feature), end = updates.end(k);
        for (int64_t entry = first; entry < end && updates.row_ids[entry] < tile.feature + kStrips; ++entry) {
            strips |= 1u << (updates.row_ids[entry] - tile.feature);
        }
        start = first * updates.width + tile.offset;
    } else if (weight != 0) {
        strips = ~0u;
        start = k * updates.tail_width + tile.offset;
    }
    clients.weights[threadIdx.x] = weight;
    clients.starts[threadIdx.x] = start;
    clients.strips[threadIdx.x] = strips;
}

// The whole warp must call it. Returns how many there are.
__device__ int list_holders(const Clients& clients, int count, int strip, uint8_t* holders) {
    const int lane = threadIdx.x % kWarp;
    int listed = 0;
    for (int first = 0; first < count; first += kWarp) {
        const bool holds = clients.strips[first + lane] >> strip & 1;
        const unsigned holding = __ballot_sync(kFullWarp, holds);
        if (holds) holders[listed + __popc(holding & ((1u << lane) - 1))] = static_cast<uint8_t>(first + lane);
        listed += __popc(holding);
    }
    __syncwarp();
    return listed;
}

// `values` points at this lane's value of a row, and a client's strips lie `stride` apart.
__device__ double add_rows(double sum, const Clients& clients, const uint8_t* holders, int count, int strip,
                           const float* values, int64_t stride) {
    for (int first = 0; first < count; first += kLoadsInFlight) {
        float loaded[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
            const int holder = holders[min(first + i, count - 1)];
            loaded[i] = values[clients.starts[holder] + __popc(clients.strips[holder] & ((1u << strip) - 1)) * stride];
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
            if (first + i < count) sum += clients.weights[holders[first + i]] * loaded[i];
        }
    }
    return sum;
}

__global__ void __launch_bounds__(kThreads) sum_tiles(const __grid_constant__ WeightedSumArgs args, int64_t slices) {
    __shared__ Clients clients;
    __shared__ uint8_t holders[kWarps][kThreads];
    __shared__ double sums[kStrips][kWarp];  // each belongs to one thread
    const UpdateMatrix& updates = args.updates;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const int64_t parts = slices * args.sums, slice_size = ceil_div(updates.clients, slices * kThreads) * kThreads;
    for (int64_t task = blockIdx.x; task < parts * tiles(updates); task += gridDim.x) {
        // The tail's tiles are the longest, so they start first.
        const Tile tile(updates, tiles(updates) - 1 - task / parts);
        const int64_t part = task % parts, begin = part / args.sums * slice_size;
        const int64_t end = begin + slice_size < updates.clients ? begin + slice_size : updates.clients;
        const double* weights = args.weights.data + part % args.sums * updates.clients;
        const float* values = tile.in_head ? updates.values.data : updates.tail.data;

        for (int strip = warp; strip < kStrips; strip += kWarps) sums[strip][lane] = 0;
        double of_shared = 0;
        for (int64_t first = begin; first < end; first += kThreads) {
            const int64_t k = first + threadIdx.x;
            const int count = static_cast<int>(end - first < kThreads ? end - first : kThreads);
            const double weight = k < end ? weights[k] : 0;
            if (weight != 0 && tile.in_head) of_shared += weight * updates.shared_scale[k];
            __syncthreads();  // the last clients may still be in use
            look_up(updates, tile, k, weight, clients);
            __syncthreads();
            for (int strip = warp; strip < kStrips && tile.column(updates, strip, 0) >= 0; strip += kWarps) {
                const int listed = list_holders(clients, count, strip, holders[warp]);
                if (tile.column(updates, strip, lane) >= 0) {
                    sums[strip][lane] = add_rows(sums[strip][lane], clients, holders[warp], listed, strip,
                                                 values + lane, tile.in_head ? updates.width : kWarp);
                }
                __syncwarp();  // before the next list overwrites this one
            }
        }
        of_shared = block_sum(of_shared);
        for (int strip = warp; strip < kStrips; strip += kWarps) {
            const int64_t column = tile.column(updates, strip, lane);
            if (column < 0) continue;
            const double shared = of_shared != 0 ? of_shared * updates.shared[column] : 0;
            args.out[part * updates.columns() + column] = sums[strip][lane] + shared;
        }
    }
}

}  // namespace

void weighted_sum(const Context& context, const WeightedSumArgs& args) {
    if (args.out.empty()) return;
    const int64_t slices = args.out.size / (args.sums * args.updates.columns());
    const unsigned blocks = blocks_for(slices * args.sums * tiles(args.updates), 1);
    launch(context, "weighted_sum", sum_tiles, {blocks, kThreads}, args, slices);
}

}  // namespace fedtd::FEDTD_TARGET
