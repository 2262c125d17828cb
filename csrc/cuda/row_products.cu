// One block for each client: one warp for short rows, and up to 32 for long ones.
#include "common/row_products.h"
#include "cuda/reduce.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kValuesPerThread = 32;

__global__ void __launch_bounds__(kMostThreads) multiply(RowProductsArgs args) {
    const UpdateMatrix updates = args.updates;
    for (int64_t k = blockIdx.x; k < updates.clients; k += gridDim.x) {
        double dot = 0, square = 0;
        for (int64_t entry = updates.begin(k) + threadIdx.x / kWarp; entry < updates.end(k);
             entry += blockDim.x / kWarp) {
            for (int64_t i = threadIdx.x % kWarp; i < updates.width; i += kWarp) {
                const double value = updates.own_row(entry)[i];
                dot += value * args.vector[updates.row_ids[entry] * updates.width + i];
                square += value * value;
            }
        }
        for (int64_t i = threadIdx.x; i < updates.tail_width; i += blockDim.x) {
            const double value = updates.tail_of(k)[i];
            if (args.vector_has_tail()) dot += value * args.vector[updates.head_width() + i];
            square += value * value;
        }
        dot = block_sum(dot);
        square = block_sum(square);
        if (threadIdx.x == 0) {
            args.dots[k] = dot;
            args.squares[k] = square;
        }
    }
}

}  // namespace

void row_products(const Context& context, const RowProductsArgs& args) {
    const UpdateMatrix& updates = args.updates;
    if (updates.clients == 0) return;
    const int64_t each = updates.values.size / updates.clients + updates.tail_width;
    const int64_t warps = std::clamp<int64_t>(each / (kValuesPerThread * kWarp), 1, kMostThreads / kWarp);
    launch(context, "row_products", multiply, {blocks_for(updates.clients, 1), static_cast<unsigned>(warps * kWarp)},
           args);
}

}  // namespace fedtd::FEDTD_TARGET
