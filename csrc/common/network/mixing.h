// How GCN, GraphSAGE and GIN mix rows over a client's graph. The graph is symmetric, so the way back is a gather too.
//
//     GCN:        out[i] = s[i] * (s[i] * in[i] + sum of s[j] * in[j]),    s = (degree + 1)^(-1/2)
//     GIN:        the same with s = 1
//     GraphSAGE:  out[i] = kept[i] + s[i] * sum of sent[j],                s = 1 / degree, in = [sent, kept]
#pragma once

#include "common/network/graph.h"

namespace fedtd::FEDTD_TARGET {

// body(node, width) for every node.
template <class Body>
FEDTD_DEVICE void visit_nodes(const Team& team, const Adjacency& graph, int any_width, Body body) {
    const int* visits = graph.visits;
    rows_of_width(team, graph.nodes, any_width,
                  [=](int place, int width) FEDTD_LAMBDA { body(kVisitsByDegree ? visits[place] : place, width); });
}

// It is its own transpose. `bias` may be null.
template <bool Normalised>
FEDTD_PHASE void sum_with_own(const Team& team, const Adjacency& edges, const float* in, int any_width,
                              const float* bias, float* out) {
    const Adjacency graph = edges;
    visit_nodes(team, graph, any_width, [=](int node, int width) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        const Lanes scale = Normalised ? graph.scale[node] : 1;
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Summand<>{Normalised ? graph.scale[other] : 1, in + other * width};
            },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                const Lanes mixed = scale * (scale * load(in + row + column) + sum);
                store(out + row + column, bias ? mixed + load(bias + column) : mixed);
            });
    });
}

// The width is that of `out`; `in` has twice that. `bias` may be null.
FEDTD_PHASE void mean_plus_own(const Team& team, const Adjacency& edges, const float* in, int any_width,
                               const float* bias, float* out) {
    const Adjacency graph = edges;
    visit_nodes(team, graph, any_width, [=](int node, int width) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA { return Summand<>{1, in + int64_t{graph.neighbor(p)} * 2 * width}; },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                const Lanes mixed = graph.scale[node] * sum + load(in + 2 * row + width + column);
                store(out + row + column, bias ? mixed + load(bias + column) : mixed);
            });
    });
}

FEDTD_PHASE void mean_plus_own_back(const Team& team, const Adjacency& edges, const float* d_out, int any_width,
                                    float* d_in) {
    const Adjacency graph = edges;
    visit_nodes(team, graph, any_width, [=](int node, int width) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Summand<>{graph.scale[other], d_out + other * width};
            },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                store(d_in + 2 * row + column, sum);
                store(d_in + 2 * row + width + column, load(d_out + row + column));
            });
    });
}

}  // namespace fedtd::FEDTD_TARGET
