// One thread for each output. Neighbouring threads read neighbouring columns.
#include "common/segment_products.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;

__global__ void multiply(SegmentMatmulArgs args) {
    const int64_t depth = args.depth, width = args.width, step = args.transposed ? 1 : width;
    for (int64_t i = grid_thread(); i < args.out.size; i += grid_threads()) {
        const int64_t row = i / width, column = i % width;
        const float* weights =
            args.weights.data + args.segments.owner(row) * depth * width + column * (args.transposed ? depth : 1);
        float sum = 0;
        for (int64_t k = 0; k < depth; ++k) sum += args.x[row * depth + k] * weights[k * step];
        args.out[i] = sum;
    }
}

__global__ void add_outer_products(SegmentOuterArgs args) {
    const int64_t depth = args.depth, width = args.width;
    for (int64_t i = grid_thread(); i < args.out.size; i += grid_threads()) {
        const int64_t k = i / (depth * width), left = i / width % depth, right = i % width;
        float sum = 0;
        for (int64_t row = args.segments.ptr[k], end = args.segments.ptr[k + 1]; row < end; ++row)
            sum += (args.left.empty() ? 1.0f : args.left[row * depth + left]) * args.right[row * width + right];
        args.out[i] = sum;
    }
}

}  // namespace

void segment_matmul(const Context& context, const SegmentMatmulArgs& args) {
    launch(context, "segment_matmul", multiply, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

void segment_outer(const Context& context, const SegmentOuterArgs& args) {
    launch(context, "segment_outer", add_outer_products, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
