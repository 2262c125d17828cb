// Many rows: slabs of columns are packed into panels, and each thread multiplies whole rows of blocks. Few rows would
// leave panels mostly empty and threads idle, so there the threads take plain dot products over slices of the depth.
#include "common/gram.h"

#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int64_t kSlab = 4 * kFloatRun;
constexpr int64_t kFewRows = 24;

// One run of the product of two panels. It goes in steps whose operands stay in the first-level cache while every tile
// uses them, and between them the tiles fetch the next step's.
void multiply_run(const float* a, const float* b, int64_t rows, int64_t depth, Tile<>* tiles) {
    constexpr int kStep = 64;
    for (int64_t begin = 0; begin < depth; begin += kStep, a += kStep * kPanel, b += kStep * kPanel) {
        const int64_t length = std::min<int64_t>(kStep, depth - begin);
        for (int row = 0; row < rows; row += kTileRows) {
            Tile<> tile = begin ? tiles[row / kTileRows] : Tile<>{};
            const int ahead = kStep * (kPanel + row) * sizeof(float);
            for (int64_t k = 0; k < length; ++k) {
                prefetch_ahead<1>(a + k * kTileRows, ahead);
                prefetch_ahead<1>(b + k * kTileRows, ahead);
                tile.add_outer(a + k * kPanel + row, b + k * kPanel);
            }
            tiles[row / kTileRows] = tile;
        }
    }
}

template <class Out>
void multiply_block(const float* a, const float* b, int64_t rows, int64_t depth, Out (&block)[kPanel][kPanel]) {
    Tile<> tiles[kPanel / kTileRows];
    for (int64_t k = 0; k < depth; k += kFloatRun) {
        multiply_run(a + k * kPanel, b + k * kPanel, rows, std::min<int64_t>(kFloatRun, depth - k), tiles);
        for (int64_t row = 0; row < rows; row += kTileRows) {
            float run[kTileRows][kPanel];
            tiles[row / kTileRows].store(run[0], kPanel);
            for (int i = 0; i < kTileRows; ++i) {
                for (int j = 0; j < kPanel; ++j) block[row + i][j] = k ? block[row + i][j] + run[i][j] : run[i][j];
            }
        }
    }
}

// Adds one slab's part to a row of blocks. After the last slab, a symmetric product's blocks are also mirrored.
template <class Out>
void multiply_block_row(const GramArgs& args, const float* a, const float* b, int64_t top, int64_t begin, int64_t depth,
                        Out* out) {
    const int64_t stride = args.b.count(), rows = std::min<int64_t>(kPanel, args.a.count() - top);
    for (int64_t left = 0; left < (args.symmetric ? top + 1 : stride); left += kPanel) {
        const int64_t columns = std::min<int64_t>(kPanel, stride - left);
        for (int64_t i = 0; i < rows; ++i) {
            for (int64_t j = 0; j < columns; j += 64 / sizeof(Out))
                __builtin_prefetch(out + (top + i) * stride + left + j, 1, 2);
        }
        Out block[kPanel][kPanel];
        multiply_block(a + top * depth, b + left * depth, rows, depth, block);
        for (int64_t i = 0; i < rows; ++i) {
            Out* row = out + (top + i) * stride + left;
            for (int64_t j = 0; j < columns; ++j) row[j] = begin ? block[i][j] += row[j] : block[i][j];
        }
        if (!args.symmetric || left == top || begin + depth < args.depth) continue;
        for (int64_t j = 0; j < columns; ++j) {
            for (int64_t i = 0; i < rows; ++i) out[(left + j) * stride + top + i] = block[i][j];
        }
    }
}

template <class Out>
void many_rows(const Context& context, const GramArgs& args, Out* out) {
    const int64_t a_rows = ceil_div(args.a.count(), kPanel) * kPanel;
    const int64_t b_rows = args.symmetric ? 0 : ceil_div(args.b.count(), kPanel) * kPanel;
    const Scratch<float> panels((a_rows + b_rows) * std::min(kSlab, args.depth));
#pragma omp parallel num_threads(context.threads)
    for (int64_t begin = 0; begin < args.depth; begin += kSlab) {
        const int64_t depth = std::min(kSlab, args.depth - begin);
#pragma omp for
        for (int64_t row = 0; row < a_rows + b_rows; row += kPanel) {
            const bool in_a = row < a_rows;
            pack_panel(in_a ? args.a : args.b, args.depth, in_a ? row : row - a_rows, begin, depth, 0,
                       &panels[row * depth]);
        }
        const float* b = panels.data() + (args.symmetric ? 0 : a_rows * depth);
#pragma omp for schedule(dynamic)
        for (int64_t top = a_rows - kPanel; top >= 0; top -= kPanel) {
            multiply_block_row(args, panels.data(), b, top, begin, depth, out);
        }
    }
}

void scale_rows(const ScaledRows& rows, int64_t stride, int64_t begin, int64_t depth, float (*scaled)[kFloatRun]) {
    for (int64_t row = 0; row < rows.count(); ++row) {
        const float scale = rows.scale[row], *values = &rows.values[row * stride + begin];
        for (int64_t k = 0; k < depth; ++k) scaled[row][k] = scale * values[k];
        std::fill(scaled[row] + depth, scaled[row] + kFloatRun, 0.0f);
    }
}

void dot_slice(const GramArgs& args, int64_t begin, int64_t end, double* out) {
    const int64_t rows = args.a.count(), columns = args.b.count();
    alignas(64) float a[kFewRows][kFloatRun], own_b[kFewRows][kFloatRun];
    const auto b = args.symmetric ? a : own_b;
    FloatVector sums[kFewRows * kFewRows];
    std::fill_n(sums, rows * columns, FloatVector{});
    for (int64_t k = begin; k < end; k += kFloatRun) {
        const int64_t depth = std::min<int64_t>(kFloatRun, end - k);
        scale_rows(args.a, args.depth, k, depth, a);
        if (!args.symmetric) scale_rows(args.b, args.depth, k, depth, b);
        for (int64_t i = 0; i < rows; ++i) {
            for (int64_t j = args.symmetric ? i : 0; j < columns; ++j) {
                FloatVector sum{};
                for (int c = 0; c < kFloatRun; c += kVectorFloats) sum += load_vector(a[i] + c) * load_vector(b[j] + c);
                sums[i * columns + j] += sum;
            }
        }
    }
    for (int64_t pair = 0; pair < rows * columns; ++pair) {
        out[pair] = 0;
        for (int lane = 0; lane < kVectorFloats; ++lane) out[pair] += sums[pair][lane];
    }
}

template <class Out>
void few_rows(const Context& context, const GramArgs& args, Out* out) {
    constexpr int64_t kSlice = 32 * kFloatRun;
    const int64_t columns = args.b.count(), pairs = args.a.count() * columns, slices = ceil_div(args.depth, kSlice);
    const Scratch<double> partial(slices * pairs);
#pragma omp parallel for num_threads(context.threads) if (slices > 1)
    for (int64_t slice = 0; slice < slices; ++slice) {
        dot_slice(args, slice * kSlice, std::min((slice + 1) * kSlice, args.depth), &partial[slice * pairs]);
    }
    for (int64_t pair = 0; pair < pairs; ++pair) {
        const int64_t i = pair / columns, j = pair % columns,
                      computed = args.symmetric && j < i ? j * columns + i : pair;
        double sum = 0;
        for (int64_t slice = 0; slice < slices; ++slice) sum += partial[slice * pairs + computed];
        out[pair] = static_cast<Out>(sum);
    }
}

template <class Out>
void multiply(const Context& context, const GramArgs& args, Span<Out> out) {
    if (out.empty()) return;
    if (std::max(args.a.count(), args.b.count()) <= kFewRows) return few_rows(context, args, out.data);
    // Products this short are quicker to repeat than to mirror.
    GramArgs chosen = args;
    chosen.symmetric &= args.depth > 64;
    many_rows(context, chosen, out.data);
}

}  // namespace

void gram(const Context& context, const GramArgs& args) {
    multiply(context, args, args.out32);
    multiply(context, args, args.out64);
}

}  // namespace fedtd::FEDTD_TARGET
