// How GCN, GraphSAGE and GIN mix rows over a client's graph. The graph is symmetric, so the way back is a gather too.
//
//     GCN:        out[i] = s[i] * (s[i] * in[i] + sum of s[j] * in[j]),    s = (degree + 1)^(-1/2)
//     GIN:        the same with s = 1
//     GraphSAGE:  out[i] = kept[i] + s[i] * sum of sent[j],                s = 1 / degree, in = [sent, kept]
#pragma once

#include "common/network/graph.h"

namespace fedtd::FEDTD_TARGET {

// body(node, columns) for every node, to sum over its neighbours.
template <class Body>
FEDTD_DEVICE void visit_nodes(const Team& team, const Adjacency& graph, int width, Body body) {
    const int *visits = graph.visits, *begin = graph.begin, *end = graph.end;
    const auto node = [=](int place) FEDTD_LAMBDA { return kVisitsByDegree ? visits[place] : place; };
    for_sums(
        team, graph.nodes, width, graph.nodes,
        [=](int place) FEDTD_LAMBDA { return end[node(place)] - begin[node(place)]; },
        [=](int place, auto columns) FEDTD_LAMBDA { body(node(place), columns); });
}

// It is its own transpose. `bias` may be null.
template <bool Normalised>
FEDTD_PHASE void sum_with_own(const Team& team, const Adjacency& edges, const float* in, int width, const float* bias,
                              float* out) {
    const Adjacency graph = edges;
    visit_nodes(team, graph, width, [=](int node, auto columns) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * columns.width;
        const float scale = Normalised ? graph.scale[node] : 1;
        columns.sum_rows(
            graph.begin[node], graph.end[node],
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Summand<>{Normalised ? graph.scale[other] : 1, in + other * columns.width};
            },
            [=](int column, Strip sum) FEDTD_LAMBDA {
                const Strip mixed = scale * (scale * load_strip(in + row + column) + sum);
                store_strip(out + row + column, bias ? mixed + load_strip(bias + column) : mixed);
            });
    });
}

// The width is that of `out`; `in` has twice that. `bias` may be null.
FEDTD_PHASE void mean_plus_own(const Team& team, const Adjacency& edges, const float* in, int width, const float* bias,
                               float* out) {
    const Adjacency graph = edges;
    visit_nodes(team, graph, width, [=](int node, auto columns) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * columns.width;
        columns.sum_rows(
            graph.begin[node], graph.end[node],
            [=](int p) FEDTD_LAMBDA { return Summand<>{1, in + int64_t{graph.neighbor(p)} * 2 * columns.width}; },
            [=](int column, Strip sum) FEDTD_LAMBDA {
                const Strip mixed = graph.scale[node] * sum + load_strip(in + 2 * row + columns.width + column);
                store_strip(out + row + column, bias ? mixed + load_strip(bias + column) : mixed);
            });
    });
}

FEDTD_PHASE void mean_plus_own_back(const Team& team, const Adjacency& edges, const float* d_out, int width,
                                    float* d_in) {
    const Adjacency graph = edges;
    visit_nodes(team, graph, width, [=](int node, auto columns) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * columns.width;
        columns.sum_rows(
            graph.begin[node], graph.end[node],
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Summand<>{graph.scale[other], d_out + other * columns.width};
            },
            [=](int column, Strip sum) FEDTD_LAMBDA {
                store_strip(d_in + 2 * row + column, sum);
                store_strip(d_in + 2 * row + columns.width + column, load_strip(d_out + row + column));
            });
    });
}

}  // namespace fedtd::FEDTD_TARGET
