// A loop per node would mispredict its exit at every node. Here one loop keeps a running sum over the edges of many
// nodes, and a node's sum is a difference of two. One 64-bit word carries both the degrees and their squares.
#include "common/neighbor_degree_std.h"

#include <algorithm>

#include "cpu/scratch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int32_t kNodesPerTask = 512;
constexpr int32_t kEdgesPerRun = 2048;
constexpr int kSumBits = 26;

void by_running_sums(const GraphBatch batch, const uint16_t* degrees, int32_t first, int32_t count, float* out) {
    const int32_t* offsets = batch.offsets.data + first;
    uint64_t at_edge[kEdgesPerRun + 1], at_node[kNodesPerTask + 1];
    at_edge[0] = 0;
    for (int32_t node = 0, begin = offsets[0]; node <= count; begin += kEdgesPerRun) {
        const int32_t length = std::min(kEdgesPerRun, offsets[count] - begin);
        const int32_t* neighbors = batch.neighbors.data + begin;
        uint64_t sum = at_edge[0];  // it may wrap; a difference of two is still right
#pragma GCC unroll 8
        for (int64_t edge = 0; edge < length; ++edge) {
            const uint64_t degree = degrees[neighbors[edge]];
            at_edge[edge + 1] = sum += degree * ((degree << kSumBits) + 1);
        }
        const int64_t done = std::upper_bound(offsets + node, offsets + count + 1, begin + length) - offsets;
#pragma GCC unroll 4
        for (; node < done; ++node) at_node[node] = at_edge[offsets[node] - begin];
        at_edge[0] = sum;
    }
    for (int64_t node = 0; node < count; ++node) {
        const uint64_t both = at_node[node + 1] - at_node[node];
        out[first + node] = deviation_of(degrees[first + node], both & ((1 << kSumBits) - 1), both >> kSumBits);
    }
}

void node_by_node(const GraphBatch batch, int32_t first, int32_t count, float* out) {
    for (int32_t node = first; node < first + count; ++node) {
        int64_t sum = 0, squares = 0;
        for (int32_t edge = batch.offsets[node]; edge < batch.offsets[node + 1]; ++edge) {
            const int64_t degree = batch.degree(batch.neighbors[edge]);
            sum += degree;
            squares += degree * degree;
        }
        out[node] = deviation_of(batch.degree(node), sum, squares);
    }
}

// Whether a node of this degree keeps both sums within their bits, even if all its neighbours have the largest.
bool fits_one_word(int64_t degree, int64_t largest) {
    return largest <= UINT16_MAX && degree * largest < int64_t{1} << kSumBits &&
           degree * largest * largest < int64_t{1} << (64 - kSumBits);
}

}  // namespace

void neighbor_degree_std(const Context& context, const NeighborDegreeStdArgs& args) {
    const GraphBatch batch = args.batch;
    const int32_t nodes = batch.nodes();
    const Scratch<uint16_t> table(nodes);
    uint16_t* degrees = table.data();
    int32_t largest = 0;
#pragma omp parallel num_threads(context.threads) firstprivate(batch, degrees)
    {
#pragma omp for reduction(max : largest)
        for (int64_t v = 0; v < nodes; ++v) {
            const int32_t degree = batch.degree(v);
            degrees[v] = static_cast<uint16_t>(degree);
            largest = degree > largest ? degree : largest;
        }
#pragma omp for schedule(dynamic, 8)
        for (int32_t first = 0; first < nodes; first += kNodesPerTask) {
            const int32_t count = std::min(kNodesPerTask, nodes - first);
            if (fits_one_word(largest, largest) ||
                fits_one_word(*std::max_element(degrees + first, degrees + first + count), largest)) {
                by_running_sums(batch, degrees, first, count, args.out.data);
            } else {
                node_by_node(batch, first, count, args.out.data);
            }
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET
