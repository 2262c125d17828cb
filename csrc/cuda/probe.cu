#include "common/probe.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 128;

__global__ void add_one(ProbeArgs args) {
    for (int64_t i = grid_thread(); i < args.x.size; i += grid_threads()) args.out[i] = args.x[i] + 1;
}

}  // namespace

void probe(const Context& context, const ProbeArgs& args) {
    launch(context, "probe", add_one, {blocks_for(args.x.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
