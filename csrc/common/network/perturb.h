// A perturbed copy of a client's graph: each edge is dropped by a draw of its own, and random pairs are added.
// Rows are placed by atomic counters in any order and then sorted, so the graph does not depend on that order.
#pragma once

#include "common/network/graph.h"

namespace fedtd::FEDTD_TARGET {

// For values of which all but a few are in order.
FEDTD_DEVICE void sort_by_insertion(int* values, int begin, int end) {
    for (int next = begin + 1; next < end; ++next) {
        const int value = values[next];
        int place = next;
        for (; place > begin && values[place - 1] > value; --place) values[place] = values[place - 1];
        values[place] = value;
    }
}

// Returns the end, without repeats.
FEDTD_DEVICE int sort_distinct(int* values, int begin, int end) {
    sort_by_insertion(values, begin, end);
    int kept = begin;
    for (int p = begin; p < end; ++p)
        if (p == begin || values[p] != values[kept - 1]) values[kept++] = values[p];
    return kept;
}

// Writes the edges into `to`. Both ends of an added pair lie in one member graph.
FEDTD_PHASE void rewire(const Team& team, const Graph& source, Key key, float drop, int64_t added,
                        const EdgeBuffers& to, int* total) {
    const Adjacency graph = source.edges;
    const Members members = source.members;
    const int nodes = graph.nodes;
    const Key drops = derive(key, kDroppedEdges), sources = derive(key, kAddedSources);
    const Key targets = derive(key, kAddedTargets);
    int *begin = to.begin, *end = to.end, *neighbors = to.neighbors;
    const auto for_added_edges = [&](auto body) {
        team.each(added, [&](int64_t pair) FEDTD_LAMBDA {
            const auto counter = static_cast<uint32_t>(pair);
            const int u = random_below(sources, counter, nodes), member = members.ptr ? members.of_node(u) : 0;
            const int first = members.ptr ? members.begin(member) : 0;
            const int v =
                first + random_below(targets, counter, members.ptr ? members.begin(member + 1) - first : nodes);
            if (u == v) return;
            body(u, v);
            body(v, u);
        });
    };

    team.each(nodes, [&](int64_t node) FEDTD_LAMBDA {
        end[node] = graph.end[node] - graph.begin[node];
        if (node == 0) *total = 0;
    });
    for_added_edges([&](int node, int) FEDTD_LAMBDA { team.add(end + node, 1); });
    team.each(nodes, [&](int64_t node) FEDTD_LAMBDA {
        int next = begin[node] = team.add(total, end[node]);
        for (int p = graph.begin[node]; p < graph.end[node]; ++p) {
            const int64_t other = graph.neighbor(p), pair = node < other ? node * nodes + other : other * nodes + node;
            neighbors[next] = static_cast<int>(other);
            next += uniform(drops, static_cast<uint32_t>(pair)) >= drop;
        }
        end[node] = next;
    });
    for_added_edges([&](int node, int other) FEDTD_LAMBDA { neighbors[team.add(end + node, 1)] = other; });
    team.each(nodes, [&](int64_t node) FEDTD_LAMBDA { end[node] = sort_distinct(neighbors, begin[node], end[node]); });
}

}  // namespace fedtd::FEDTD_TARGET
