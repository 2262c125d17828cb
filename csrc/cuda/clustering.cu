// One thread for each edge, whatever the sizes of the graphs: it looks the shorter list of neighbours up in the longer,
// so a hub costs a logarithm. Counts are integers, so the order of the atomic additions does not matter.
#include "common/clustering.h"
#include "common/search.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 128;

// A triangle is credited to u by its edge from u to the lower of the other two corners.
__global__ void count_triangles(ClusteringArgs args) {
    const GraphBatch batch = args.batch;
    for (int64_t edge = grid_thread(); edge < batch.neighbors.size; edge += grid_threads()) {
        const int64_t u = segment_of(batch.offsets, edge), v = batch.neighbors[edge];
        if (u > v) continue;
        const bool u_is_shorter = batch.degree(u) < batch.degree(v);
        const int64_t shorter = u_is_shorter ? u : v, longer = u_is_shorter ? v : u, end = batch.offsets[longer + 1];
        int64_t place = batch.offsets[longer];
        int32_t at_u = 0, at_v = 0;
        for (int32_t next = batch.offsets[shorter]; next < batch.offsets[shorter + 1]; ++next) {
            const int32_t w = batch.neighbors[next];
            place = first_at_least(batch.neighbors, place, end, w);
            if (place == end) break;
            if (batch.neighbors[place] != w) continue;
            at_u += w > v;
            at_v += w > u;
        }
        if (at_u) atomicAdd(&args.triangles[u], at_u);
        if (at_v) atomicAdd(&args.triangles[v], at_v);
    }
}

__global__ void divide_by_pairs(ClusteringArgs args) {
    for (int64_t v = grid_thread(); v < args.out.size; v += grid_threads()) {
        args.out[v] = clustering_of(args.triangles[v], args.batch.degree(v));
    }
}

}  // namespace

void clustering(const Context& context, const ClusteringArgs& args) {
    launch(context, "clustering", count_triangles, {blocks_for(args.batch.neighbors.size, kThreads), kThreads}, args);
    launch(context, "clustering", divide_by_pairs, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
