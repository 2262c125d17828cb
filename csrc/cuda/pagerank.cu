// Chebyshev iteration. Its weights and its length follow from the damping alone, so unlike conjugate gradients it needs
// no sum over a graph and no test of convergence: about 50 launches over all nodes, for graphs of any number and size.
#include <cmath>

#include "common/pagerank.h"
#include "cuda/neighborhood.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 128;

// One block for each graph. Until the end, the output holds each node's scale.
__global__ void start(PagerankArgs args) {
    const GraphBatch batch = args.batch;
    for (int64_t graph = blockIdx.x; graph < batch.graphs(); graph += gridDim.x) {
        const int32_t first = batch.ptr[graph], last = batch.ptr[graph + 1];
        if (first == last) continue;
        int32_t isolated = 0;
        for (int32_t v = first + threadIdx.x; v < last; v += kThreads) isolated += batch.degree(v) == 0;
        const int32_t degree_sum = batch.offsets[last] - batch.offsets[first];
        const PagerankStart known(args.damping, last - first, block_sum(isolated), degree_sum);
        for (int32_t v = first + threadIdx.x; v < last; v += kThreads) {
            args.workspace[v] = args.workspace[int64_t{batch.nodes()} + v] = known.guess;
            args.out[v] = static_cast<float>(known.scale);
        }
    }
}

// Overwrites the iterate before `y` with the one after it.
__global__ void iterate(GraphBatch batch, double damping, double weight, const double* y, double* other) {
    for (int64_t v = grid_thread(); v < nodes_in_whole_warps(batch); v += grid_threads()) {
        const double pulled = sum_over_neighbors(batch, v, [&](int32_t u) { return y[u]; });
        if (v >= batch.nodes() || batch.degree(v) == 0) continue;
        other[v] += weight * ((1 + damping * pulled) / batch.degree(v) - other[v]);
    }
}

__global__ void finish(PagerankArgs args, const double* y) {
    for (int64_t v = grid_thread(); v < args.out.size; v += grid_threads()) {
        args.out[v] = pagerank_of(args.out[v], args.batch.degree(v), y[v]);
    }
}

// With S the sum of degrees, the error of √d·y starts no longer than 2√S / (1 − α), and k steps multiply that by at
// most 2·rate^k. No entry of √d·y is below 1/√S, which turns this into a bound on each relative error.
int steps_needed(const PagerankArgs& args) {
    const double damping = args.damping, rate = damping / (1 + std::sqrt(1 - damping * damping));
    const double worst = 4 * (1.0 + args.batch.neighbors.size) / (1 - damping);
    return damping == 0 ? 1 : static_cast<int>(std::ceil(std::log(kPagerankTolerance / worst) / std::log(rate)));
}

}  // namespace

void pagerank(const Context& context, const PagerankArgs& args) {
    if (args.out.empty()) return;
    launch(context, "pagerank", start, {blocks_for(args.batch.graphs(), 1), kThreads}, args);
    const LaunchShape over_nodes{blocks_for(args.out.size, kThreads), kThreads};
    double *y = args.workspace.data, *other = y + args.out.size;
    double weight = 1;
    for (int step = 0, steps = steps_needed(args); step < steps; ++step) {
        launch(context, "pagerank", iterate, over_nodes, args.batch, args.damping, weight, y, other);
        std::swap(y, other);
        weight = 1 / (1 - args.damping * args.damping * (step == 0 ? 0.5 : weight / 4));
    }
    launch(context, "pagerank", finish, over_nodes, args, y);
}

}  // namespace fedtd::FEDTD_TARGET
