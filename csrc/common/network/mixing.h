// How GCN and GraphSAGE mix rows over a client's graph. The graph is symmetric, so the way back is a gather too.
//
//     GCN:        out[i] = s[i] * (s[i] * in[i] + sum of s[j] * in[j]),    s = (degree + 1)^(-1/2)
//     GraphSAGE:  out[i] = kept[i] + s[i] * sum of sent[j],                s = 1 / degree, in = [sent, kept]
#pragma once

#include "common/network/products.h"

namespace fedtd::FEDTD_TARGET {

// Node i's neighbours are neighbors[p] - first_node, for p from begin[i] to end[i].
struct Adjacency {
    int nodes, first_node;
    const int *begin, *end, *neighbors;
    const float* scale = nullptr;
    const int* visits = nullptr;  // all nodes, in the order that is quickest to take them in

    FEDTD_DEVICE int neighbor(int p) const { return neighbors[p] - first_node; }
};

FEDTD_DEVICE Adjacency adjacency_of(const Batch& batch, int64_t client) {
    const int first = batch.ptr[client];
    const int* offsets = batch.offsets.data + first;
    return {batch.ptr[client + 1] - first, first, offsets, offsets + 1, batch.neighbors.data};
}

// A loop over a node's few neighbours ends unpredictably, unless the nodes before had as many. So within each window,
// small enough to stay in cache, nodes are taken by degree.
FEDTD_DEVICE void order_by_degree(const Adjacency& graph, int first, int last, int* visits) {
    constexpr int kGroups = 16;
    const auto group = [&](int node) FEDTD_LAMBDA {
        const int degree = graph.end[node] - graph.begin[node];
        return degree < kGroups ? degree : kGroups - 1;
    };
    int next[kGroups + 1] = {first};
    for (int node = first; node < last; ++node) ++next[group(node) + 1];
    for (int g = 0; g < kGroups; ++g) next[g + 1] += next[g];
    for (int node = first; node < last; ++node) visits[next[group(node)]++] = node;
}

FEDTD_PHASE Adjacency ready_to_mix(const Team& team, Adjacency graph, Mixing mixing, const View& view) {
    constexpr int kWindow = 512;
    float* scale = view.node_scale;
    team.each(graph.nodes, [=](int64_t node) FEDTD_LAMBDA {
        const auto degree = static_cast<float>(graph.end[node] - graph.begin[node]);
        scale[node] = 1 / (mixing == Mixing::gcn ? sqrtf(degree + 1) : degree > 1 ? degree : 1);
    });
    team.each(ceil_div(graph.nodes, kWindow), [&](int64_t window) FEDTD_LAMBDA {
        const int first = static_cast<int>(window) * kWindow;
        order_by_degree(graph, first, graph.nodes - first < kWindow ? graph.nodes : first + kWindow, view.visits);
    });
    graph.scale = scale;
    graph.visits = view.visits;
    return graph;
}

// body(node, width) for every node.
template <class Body>
FEDTD_DEVICE void visit_nodes(const Team& team, const Adjacency& graph, int any_width, Body body) {
    rows_of_width(team, graph.nodes, any_width,
                  [=](int place, int width) FEDTD_LAMBDA { body(graph.visits[place], width); });
}

// It is its own transpose. `bias` may be null.
FEDTD_PHASE void normalised_sum(const Team& team, Adjacency graph, const float* in, int any_width, const float* bias,
                                float* out) {
    visit_nodes(team, graph, any_width, [=](int node, int width) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        const Lanes scale = graph.scale[node];
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Term<>{graph.scale[other], in + other * width};
            },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                const Lanes mixed = scale * (scale * load(in + row + column) + sum);
                store(out + row + column, bias ? mixed + load(bias + column) : mixed);
            });
    });
}

// The width is that of `out`; `in` has twice that. `bias` may be null.
FEDTD_PHASE void mean_plus_own(const Team& team, Adjacency graph, const float* in, int any_width, const float* bias,
                               float* out) {
    visit_nodes(team, graph, any_width, [=](int node, int width) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA { return Term<>{1, in + int64_t{graph.neighbor(p)} * 2 * width}; },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                const Lanes mixed = graph.scale[node] * sum + load(in + 2 * row + width + column);
                store(out + row + column, bias ? mixed + load(bias + column) : mixed);
            });
    });
}

FEDTD_PHASE void mean_plus_own_back(const Team& team, Adjacency graph, const float* d_out, int any_width, float* d_in) {
    visit_nodes(team, graph, any_width, [=](int node, int width) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Term<>{graph.scale[other], d_out + other * width};
            },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                store(d_in + 2 * row + column, sum);
                store(d_in + 2 * row + width + column, load(d_out + row + column));
            });
    });
}

// Inverted dropout, as a factor. The same key and counter give the same factor on the way back.
struct Dropout {
    Key key;
    float rate, scale;

    FEDTD_DEVICE Dropout(Key key, float rate) : key(key), rate(rate), scale(1 / (1 - rate)) {}

    FEDTD_DEVICE Lanes factor(uint32_t counter, uint32_t lane_mask = kLanes - 1) const {
        return rate == 0 ? Lanes(1.0f) : where_positive(rate - uniform_lanes(key, counter, lane_mask), 0.0f, scale);
    }
};

// One layer's mixing, forward and back. `vectors` is its bias, followed for GAT by its two attention vectors.
struct Layer {
    Adjacency graph;
    Matrix in, out, d_in, d_out;
    const float* vectors;
    int heads;
    const Attention* attention;
    Dropout dropout;
};

}  // namespace fedtd::FEDTD_TARGET
