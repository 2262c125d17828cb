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
    const Messages* messages;

    FEDTD_DEVICE bool has_messages() const { return kListsMessages && messages->ptr; }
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

    // Part by part, since a GPU would load all of it into registers first.
    FEDTD_DEVICE void become(const Graph& other) { x = other.x, edges = other.edges, members = other.members; }

    FEDTD_DEVICE int samples() const { return members.ptr ? members.count : edges.nodes; }
};

// A loop over a short run, such as a node's neighbours, ends unpredictably unless the runs before were as long. So
// `order` gets item(0), item(1) and so on, sorted by length within windows that stay in cache. item() may read it.
template <class Item, class Length>
FEDTD_DEVICE void order_by_length(const Team& team, int count, Item item, Length length, int* order) {
    constexpr int kGroups = 32, kWindow = 512;
    team.each(ceil_div(count, kWindow), [&](int64_t window) FEDTD_LAMBDA {
        const int first = static_cast<int>(window) * kWindow, size = count - first < kWindow ? count - first : kWindow;
        int items[kWindow], groups[kWindow], next[kGroups + 1] = {first};
        for (int i = 0; i < size; ++i) {
            const int own = length(items[i] = item(first + i));
            ++next[(groups[i] = own < kGroups ? own : kGroups - 1) + 1];
        }
        for (int g = 0; g < kGroups; ++g) next[g + 1] += next[g];
        for (int i = 0; i < size; ++i) order[next[groups[i]]++] = items[i];
    });
}

// In cpu/messages.h.
void list_messages(const Team& team, const Adjacency& graph);

// Fills the graph's `scale`, `visits` and `messages`, which lie in `buffers`.
FEDTD_PHASE void prepare_to_mix(const Team& team, const Adjacency& graph, Mixing mixing, const EdgeBuffers& buffers) {
    float* scale = buffers.scale;
    const int *begin = graph.begin, *end = graph.end;
    team.each(graph.nodes, [=](int64_t node) FEDTD_LAMBDA {
        const auto degree = static_cast<float>(end[node] - begin[node]);
        scale[node] = 1 / (mixing == Mixing::gcn ? sqrtf(degree + 1) : degree > 1 ? degree : 1);
    });
    if constexpr (kVisitsByDegree) {
        order_by_length(
            team, graph.nodes, [](int node) FEDTD_LAMBDA { return node; },
            [=](int node) FEDTD_LAMBDA { return end[node] - begin[node]; }, buffers.visits);
    }
    if constexpr (kListsMessages) {
        if (graph.has_messages()) list_messages(team, graph);
    }
}

FEDTD_DEVICE Adjacency adjacency_in(const EdgeBuffers& buffers, int nodes) {
    return {
        nodes, 0, 0, buffers.begin, buffers.end, buffers.neighbors, buffers.scale, buffers.visits, &buffers.messages};
}

}  // namespace fedtd::FEDTD_TARGET
