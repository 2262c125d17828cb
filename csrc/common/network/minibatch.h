// Some of a client's member graphs, laid end to end as one graph with dense features.
#pragma once

#include "common/network/graph.h"

namespace fedtd::FEDTD_TARGET {

// `picked` holds the members' places in `source`, and `members` where their nodes go.
FEDTD_PHASE void gather_members(const Team& team, const Graph& source, const int* picked, const Members& members,
                                const View& view) {
    const Inputs& x = source.x;
    const Adjacency& from = source.edges;
    const int nodes = members.begin(members.count), features = x.features;
    float* dense = view.features.dense;
    fill_zeros(team, dense, ceil_div(int64_t{nodes} * features, kLanes) * kLanes);
    team.each(members.count, [&](int64_t member) FEDTD_LAMBDA {
        const int first = source.members.begin(picked[member]), last = source.members.begin(picked[member] + 1);
        const int shift = members.begin(static_cast<int>(member)) - first;
        int64_t slot = first_at_least(Span<const int>{x.dense_nodes}, 0, x.dense_count, x.first_node + first);
        for (int node = first; node < last; ++node) {
            // Neighbours keep their places, with gaps between members, so that nothing need be counted.
            const int begin = from.begin[node], end = from.end[node];
            view.edges.begin[node + shift] = begin - from.first_entry;
            view.edges.end[node + shift] = end - from.first_entry;
            for (int p = begin; p < end; ++p) view.edges.neighbors[p - from.first_entry] = from.neighbor(p) + shift;

            view.node_numbers[node + shift] = node + shift;
            float* row = dense + int64_t{node + shift} * features;
            for (int p = x.offsets[node] - x.first_entry; p < x.offsets[node + 1] - x.first_entry; ++p)
                row[x.columns[p]] += x.values[p];
            if (slot == x.dense_count || x.dense_nodes[slot] != x.first_node + node) continue;
            for (int column = 0; column < features; ++column) row[column] += x.dense[slot * features + column];
            ++slot;
        }
    });
}

// What gather_members() left in the view. Its rows of W1 meet no sparse entries.
FEDTD_DEVICE Graph gathered(const Members& members, const View& view, int features) {
    const int nodes = members.begin(members.count);
    Graph graph{};
    graph.x.nodes = graph.x.dense_count = nodes, graph.x.features = features;
    graph.x.dense_nodes = view.node_numbers, graph.x.dense = view.features.dense;
    graph.edges = adjacency_in(view.edges, nodes);
    graph.members = members;
    return graph;
}

}  // namespace fedtd::FEDTD_TARGET
