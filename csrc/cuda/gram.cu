// One block for each tile of the output. Few tiles would leave the device idle, so then the depth is cut into slices,
// and a second launch adds their sums in order.
#include "common/gram.h"
#include "cuda/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

__device__ void write(const GramArgs& args, int64_t place, double value) {
    if (args.out64.empty()) {
        args.out32[place] = static_cast<float>(value);
    } else {
        args.out64[place] = value;
    }
}

__global__ void multiply(GramArgs args, int64_t slices) {
    const int64_t rows = args.a.count(), columns = args.b.count();
    const int64_t across = ceil_div(columns, kTile), tiles = ceil_div(rows, kTile) * across;
    const int64_t slice_depth = ceil_div(ceil_div(args.depth, slices), kFloatRun) * kFloatRun;
    for (int64_t task = blockIdx.x; task < tiles * slices; task += gridDim.x) {
        const int64_t slice = task / tiles, top = task % tiles / across * kTile, left = task % across * kTile;
        if (args.symmetric && left < top) continue;
        const int64_t end = (slice + 1) * slice_depth < args.depth ? (slice + 1) * slice_depth : args.depth;
        double totals[kTileShare][kTileShare] = {};
        for (int64_t k = slice * slice_depth; k < end; k += kFloatRun) {
            float run[kTileShare][kTileShare] = {};
            multiply_tile<Consecutive::depth>(TileOfRows{args.a, args.depth, top}, TileOfRows{args.b, args.depth, left},
                                              k, k + kFloatRun < end ? k + kFloatRun : end, run);
            for_each_share([&](int i, int j) { totals[i][j] += run[i][j]; });
        }
        const auto put = [&](int64_t place, double value) {
            if (args.partial.empty()) return write(args, place, value);
            args.partial[slice * rows * columns + place] = value;
        };
        for_each_share([&](int i, int j) {
            const int64_t row = top + tile_row(i), column = left + tile_column(j);
            if (row >= rows || column >= columns) return;
            put(row * columns + column, totals[i][j]);
            if (args.symmetric && left > top) put(column * columns + row, totals[i][j]);
        });
    }
}

__global__ void add_slices(GramArgs args, int64_t pairs) {
    for (int64_t pair = grid_thread(); pair < pairs; pair += grid_threads()) {
        double sum = 0;
        for (int64_t place = pair; place < args.partial.size; place += pairs) sum += args.partial[place];
        write(args, pair, sum);
    }
}

}  // namespace

void gram(const Context& context, const GramArgs& args) {
    const int64_t pairs = args.a.count() * args.b.count();
    if (pairs == 0) return;
    const int64_t slices = args.partial.empty() ? 1 : args.partial.size / pairs;
    const int64_t tiles = ceil_div(args.a.count(), kTile) * ceil_div(args.b.count(), kTile);
    launch(context, "gram", multiply, {blocks_for(tiles * slices, 1), kTileThreads}, args, slices);
    if (args.partial.empty()) return;
    launch(context, "gram", add_slices, {blocks_for(pairs, kTileThreads), kTileThreads}, args, pairs);
}

}  // namespace fedtd::FEDTD_TARGET
