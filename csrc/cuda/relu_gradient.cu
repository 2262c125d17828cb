// One thread for each value.
#include "common/relu_gradient.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;

__global__ void gate_each(ReluGradientArgs args) {
    for (int64_t i = grid_thread(); i < args.out.size; i += grid_threads())
        args.out[i] = args.results[i] <= 0 ? 0.0f : args.upstream[i];
}

}  // namespace

void relu_gradient(const Context& context, const ReluGradientArgs& args) {
    launch(context, "relu_gradient", gate_each, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
