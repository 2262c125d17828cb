// The graph that a pass runs on: a client's own, a perturbed copy, or a minibatch of either.
#pragma once

#include "common/network/draws.h"
#include "common/network/inputs.h"
#include "common/search.h"

namespace fedtd::FEDTD_TARGET {

// Node i's neighbours are neighbors[p] - first_node, for p from begin[i] to end[i]. No p is below first_entry.
struct Adjacency {
    int nodes, first_node, first_entry;
    const int *begin, *end, *neighbors;
    const float* scale;
    const int* visits;  // with kVisitsByDegree: all nodes, in the order that is quickest to take them in

    FEDTD_DEVICE int neighbor(int p) const { return neighbors[p] - first_node; }
};

// The graphs of which a client is the union, each a run of its nodes. Without a readout, `ptr` is null.
struct Members {
    const int* ptr;
    int count, first_node;

    FEDTD_DEVICE int begin(int member) const { return ptr[member] - first_node; }
    FEDTD_DEVICE int of_node(int node) const {
        return static_cast<int>(segment_of(Span<const int>{ptr, count}, node + first_node));
    }
};

struct Graph {
    Inputs x;
    Adjacency edges;
    Members members;

    FEDTD_DEVICE int samples() const { return members.ptr ? members.count : edges.nodes; }
};

// A loop over a node's few neighbours ends unpredictably, unless the nodes before had as many. So within each window,
// small enough to stay in cache, nodes are taken by degree.
FEDTD_DEVICE void order_by_degree(const Team& team, const Adjacency& graph, int* visits) {
    constexpr int kGroups = 16, kWindow = 512;
    const auto group = [&](int node) FEDTD_LAMBDA {
        const int degree = graph.end[node] - graph.begin[node];
        return degree < kGroups ? degree : kGroups - 1;
    };
    team.each(ceil_div(graph.nodes, kWindow), [&](int64_t window) FEDTD_LAMBDA {
        const int first = static_cast<int>(window) * kWindow;
        const int last = graph.nodes - first < kWindow ? graph.nodes : first + kWindow;
        int next[kGroups + 1] = {first};
        for (int node = first; node < last; ++node) ++next[group(node) + 1];
        for (int g = 0; g < kGroups; ++g) next[g + 1] += next[g];
        for (int node = first; node < last; ++node) visits[next[group(node)]++] = node;
    });
}

// Fills the graph's `scale` and `visits`, which lie in `buffers`.
FEDTD_PHASE void prepare_to_mix(const Team& team, const Adjacency& graph, Mixing mixing, const EdgeBuffers& buffers) {
    float* scale = buffers.scale;
    const int *begin = graph.begin, *end = graph.end;
    team.each(graph.nodes, [=](int64_t node) FEDTD_LAMBDA {
        const auto degree = static_cast<float>(end[node] - begin[node]);
        scale[node] = 1 / (mixing == Mixing::gcn ? sqrtf(degree + 1) : degree > 1 ? degree : 1);
    });
    if constexpr (kVisitsByDegree) order_by_degree(team, graph, buffers.visits);
}

FEDTD_DEVICE Adjacency adjacency_in(const EdgeBuffers& buffers, int nodes) {
    return {nodes, 0, 0, buffers.begin, buffers.end, buffers.neighbors, buffers.scale, buffers.visits};
}

}  // namespace fedtd::FEDTD_TARGET
