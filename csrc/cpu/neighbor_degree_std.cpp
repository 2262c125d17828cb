// A loop per node would mispredict its exit at every node. Here one loop keeps running sums over the edges of many
// nodes, and a node's sums are a difference of two. Degrees are looked up in the narrowest table that holds them.
#include "common/neighbor_degree_std.h"

#include <algorithm>

#include "cpu/scratch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int32_t kNodesPerTask = 256;
constexpr int32_t kEdgesPerRun = 1024;

template <class Degree>
void deviations(const GraphBatch batch, const Degree* degrees, int32_t first, int32_t count, float* out) {
    const int32_t* offsets = batch.offsets.data + first;
    // Unsigned, because the running sums may wrap; their differences are still right.
    uint64_t sum = 0, squares = 0;
    uint64_t sum_at_edge[kEdgesPerRun + 1], squares_at_edge[kEdgesPerRun + 1];
    uint64_t sum_at_node[kNodesPerTask + 1], squares_at_node[kNodesPerTask + 1];
    for (int32_t node = 0, begin = offsets[0]; node <= count; begin += kEdgesPerRun) {
        const int32_t length = std::min(kEdgesPerRun, offsets[count] - begin);
        const int32_t* neighbors = batch.neighbors.data + begin;
        sum_at_edge[0] = sum;
        squares_at_edge[0] = squares;
#pragma GCC unroll 8
        for (int64_t edge = 0; edge < length; ++edge) {
            const uint64_t degree = degrees[neighbors[edge]];
            sum_at_edge[edge + 1] = sum += degree;
            squares_at_edge[edge + 1] = squares += degree * degree;
        }
        for (; node <= count && offsets[node] <= begin + length; ++node) {
            sum_at_node[node] = sum_at_edge[offsets[node] - begin];
            squares_at_node[node] = squares_at_edge[offsets[node] - begin];
        }
    }
    for (int32_t node = 0; node < count; ++node) {
        out[first + node] = deviation_of(offsets[node + 1] - offsets[node], sum_at_node[node + 1] - sum_at_node[node],
                                         squares_at_node[node + 1] - squares_at_node[node]);
    }
}

template <class Degree>
void with_table(const Context& context, const GraphBatch batch, float* out) {
    const int32_t nodes = batch.nodes();
    const Scratch<Degree> table(nodes);
    Degree* degrees = table.data();
#pragma omp parallel num_threads(context.threads) firstprivate(batch, degrees)
    {
#pragma omp for simd
        for (int32_t v = 0; v < nodes; ++v) degrees[v] = static_cast<Degree>(batch.degree(v));
#pragma omp for schedule(dynamic, 16)
        for (int32_t first = 0; first < nodes; first += kNodesPerTask) {
            deviations(batch, degrees, first, std::min(kNodesPerTask, nodes - first), out);
        }
    }
}

}  // namespace

void neighbor_degree_std(const Context& context, const NeighborDegreeStdArgs& args) {
    int32_t largest = 0;
    for (int32_t v = 0; v < args.batch.nodes(); ++v) largest = std::max(largest, args.batch.degree(v));
    if (largest <= UINT8_MAX) return with_table<uint8_t>(context, args.batch, args.out.data);
    if (largest <= UINT16_MAX) return with_table<uint16_t>(context, args.batch, args.out.data);
    with_table<uint32_t>(context, args.batch, args.out.data);
}

}  // namespace fedtd::FEDTD_TARGET
