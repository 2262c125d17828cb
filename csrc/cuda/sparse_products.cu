// One thread for each output, so no sum needs atomics.
#include "common/sparse_products.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;

__global__ void multiply_sparse(SparseProductArgs args) {
    for (int64_t i = grid_thread(); i < args.out.size; i += grid_threads()) {
        const int64_t row = i / args.width, column = i % args.width;
        float sum = args.matrix.times(args.dense.data, args.width, row, column);
        if (!args.biases.empty()) sum += args.biases[args.clients.owner(row) * args.width + column];
        args.out[i] = args.relu && sum < 0 ? 0.0f : sum;
    }
}

__global__ void multiply_pairs(PairProductsArgs args) {
    for (int64_t p = grid_thread(); p < args.out.size; p += grid_threads()) {
        const float* left = args.left.data + args.pattern.rows.owner(p) * args.width;
        const float* right = args.right.data + args.pattern.columns[p] * args.width;
        float sum = 0;
        for (int64_t i = 0; i < args.width; ++i) sum += left[i] * right[i];
        args.out[p] = sum;
    }
}

}  // namespace

void sparse_product(const Context& context, const SparseProductArgs& args) {
    launch(context, "sparse_product", multiply_sparse, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

void pair_products(const Context& context, const PairProductsArgs& args) {
    launch(context, "pair_products", multiply_pairs, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
