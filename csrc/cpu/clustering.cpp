// Each edge points to its end of higher degree, so no node has more than √(2E) out-edges, hubs included, and each
// triangle is met once, from its lowest corner. O(E^1.5) at worst. Counts are integers, so their order is free.
#include "common/clustering.h"

#include <algorithm>

#include "cpu/scratch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kNodesPerTask = 512;

struct Range {
    int32_t begin, end;
};

// The out-edges of a task's nodes lie together, from where their edges start in the whole graph.
void orient(const GraphBatch batch, int32_t first, int32_t last, Range* ranges, int32_t* higher) {
    int32_t kept = batch.offsets[first];
    for (int32_t u = first; u < last; ++u) {
        const int64_t rank = int64_t{batch.degree(u)} << 32 | u;
        ranges[u].begin = kept;
        for (int32_t edge = batch.offsets[u], end = batch.offsets[u + 1]; edge < end; ++edge) {
            const int32_t v = batch.neighbors[edge];
            higher[kept] = v;
            kept += (int64_t{batch.degree(v)} << 32 | v) > rank;
        }
        ranges[u].end = kept;
    }
}

// A power of two that no graph's size exceeds, so that a node's low bits name it within its graph.
int64_t mark_count(const GraphBatch& batch) {
    int64_t count = 1;
    for (int64_t graph = 0; graph < batch.graphs(); ++graph) {
        while (count < batch.ptr[graph + 1] - batch.ptr[graph]) count *= 2;
    }
    return count;
}

void add_triangles(int32_t& total, int32_t found) {
    if (!found) return;
#pragma omp atomic
    total += found;
}

// A mark is 1 + the triangles found so far that hold both u and the marked node: below √(2E), so 16 bits do.
void count_from(int32_t first, int32_t last, const Range* ranges, const int32_t* higher, uint16_t* marks, int32_t mask,
                int32_t* triangles) {
    constexpr int kAhead = 8;
    const int32_t last_edge = ranges[last - 1].end - 1;
    for (int32_t u = first; u < last; ++u) {
        const auto [begin, end] = ranges[u];
        if (end - begin < 2) continue;
        for (int32_t edge = begin; edge < end; ++edge) marks[higher[edge] & mask] = 1;
        int32_t at_u = 0;
        for (int32_t edge = begin; edge < end; ++edge) {
            __builtin_prefetch(&ranges[higher[std::min(edge + 2 * kAhead, last_edge)]]);
            __builtin_prefetch(&higher[ranges[higher[std::min(edge + kAhead, last_edge)]].begin]);
            const int32_t v = higher[edge];
            int32_t at_v = 0;
            for (int32_t next = ranges[v].begin, stop = ranges[v].end; next < stop; ++next) {
                uint16_t& mark = marks[higher[next] & mask];
                const bool closes = mark != 0;
                mark += closes;
                at_v += closes;
            }
            marks[v & mask] += at_v;
            at_u += at_v;
        }
        for (int32_t edge = begin; edge < end; ++edge) {
            uint16_t& mark = marks[higher[edge] & mask];
            add_triangles(triangles[higher[edge]], mark - 1);
            mark = 0;
        }
        add_triangles(triangles[u], at_u);
    }
}

}  // namespace

void clustering(const Context& context, const ClusteringArgs& args) {
    const GraphBatch batch = args.batch;
    const int32_t nodes = batch.nodes();
    const int64_t marks_each = mark_count(batch);
    const Scratch<Range> ranges(nodes);
    const Scratch<int32_t> higher(batch.neighbors.size);
    const Scratch<uint16_t> marks(marks_each, context.threads);
#pragma omp parallel num_threads(context.threads)
    {
        std::fill_n(marks.mine(), marks_each, 0);
#pragma omp for schedule(dynamic)
        for (int32_t first = 0; first < nodes; first += kNodesPerTask) {
            orient(batch, first, std::min(first + kNodesPerTask, nodes), ranges.data(), higher.data());
        }
#pragma omp for schedule(dynamic)
        for (int32_t first = 0; first < nodes; first += kNodesPerTask) {
            count_from(first, std::min(first + kNodesPerTask, nodes), ranges.data(), higher.data(), marks.mine(),
                       static_cast<int32_t>(marks_each - 1), args.triangles.data);
        }
#pragma omp for simd
        for (int32_t v = 0; v < nodes; ++v) args.out[v] = clustering_of(args.triangles[v], batch.degree(v));
    }
}

}  // namespace fedtd::FEDTD_TARGET
