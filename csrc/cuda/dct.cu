// Two launches of tiled products. Each transforms the columns of every matrix and writes them as rows.
#include "common/dct.h"
#include "cuda/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// `in` is one matrix of axis.length × `columns` for each client, of which only the first `stored` values exist.
template <bool kLastPass>
__global__ void transform_columns(DctArgs args, DctAxis axis, const float* in, int64_t columns, int64_t stored) {
    const int64_t across = ceil_div(axis.kept, kTile), tiles = ceil_div(columns, kTile) * across;
    for (int64_t task = blockIdx.x; task < args.updates.clients * tiles; task += gridDim.x) {
        const int64_t k = task / tiles, top = task % tiles / across * kTile, left = task % across * kTile;
        if (kLastPass && top + left > args.diagonal) continue;
        const auto matrix = [&](int column, int64_t row) {
            const int64_t place = row * columns + top + column;
            return top + column < columns && place < stored ? in[k * stored + place] : 0;
        };
        const auto basis = [&](int frequency, int64_t row) {
            return left + frequency < axis.kept ? axis.basis[row * axis.kept + left + frequency] : 0;
        };
        float sums[kTileShare][kTileShare] = {};
        multiply_tile<Consecutive::rows>(matrix, basis, 0, axis.length, sums);
        for_each_share([&](int i, int j) {
            const int64_t row = top + tile_row(i), frequency = left + tile_column(j);
            if (row >= columns || frequency >= axis.kept) return;
            if (!kLastPass) {
                args.workspace[(k * columns + row) * axis.kept + frequency] = sums[i][j];
            } else if (frequency < args.row_length(row)) {
                args.out[k * args.row_start(columns) + args.row_start(row) + frequency] = sums[i][j];
            }
        });
    }
}

LaunchShape shape_for(const DctArgs& args, const DctAxis& axis, int64_t columns) {
    return {blocks_for(args.updates.clients * ceil_div(columns, kTile) * ceil_div(axis.kept, kTile), 1), kTileThreads};
}

}  // namespace

void dct(const Context& context, const DctArgs& args) {
    launch(context, "dct", transform_columns<false>, shape_for(args, args.rows, args.columns.length), args, args.rows,
           args.updates.tail.data, args.columns.length, args.updates.tail_width);
    launch(context, "dct", transform_columns<true>, shape_for(args, args.columns, args.rows.kept), args, args.columns,
           args.workspace.data, args.rows.kept, args.columns.length * args.rows.kept);
}

}  // namespace fedtd::FEDTD_TARGET
