// One lane for each node. The sums are integers, so the result equals the CPU's.
#include "common/neighbor_degree_std.h"
#include "cuda/neighborhood.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 128;

__global__ void deviations(NeighborDegreeStdArgs args) {
    const GraphBatch batch = args.batch;
    const auto degree = [&](int32_t u) { return static_cast<long long>(batch.degree(u)); };
    for (int64_t v = grid_thread(); v < nodes_in_whole_warps(batch); v += grid_threads()) {
        const int64_t sum = sum_over_neighbors(batch, v, degree);
        const int64_t squares = sum_over_neighbors(batch, v, [&](int32_t u) { return degree(u) * degree(u); });
        if (v < batch.nodes()) args.out[v] = deviation_of(batch.degree(v), sum, squares);
    }
}

}  // namespace

void neighbor_degree_std(const Context& context, const NeighborDegreeStdArgs& args) {
    launch(context, "neighbor_degree_std", deviations, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
