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

    FEDTD_DEVICE int neighbor(int p) const { return neighbors[p] - first_node; }
};

FEDTD_DEVICE Adjacency adjacency_of(const Batch& batch, int64_t client) {
    const int first = batch.ptr[client];
    const int* offsets = batch.offsets.data + first;
    return {batch.ptr[client + 1] - first, first, offsets, offsets + 1, batch.neighbors.data};
}

FEDTD_PHASE Adjacency with_scale(const Team& team, Adjacency graph, Mixing mixing, float* scale) {
    team.each(graph.nodes, [=](int64_t node) FEDTD_LAMBDA {
        const auto degree = static_cast<float>(graph.end[node] - graph.begin[node]);
        scale[node] = 1 / (mixing == Mixing::gcn ? sqrtf(degree + 1) : degree > 1 ? degree : 1);
    });
    graph.scale = scale;
    return graph;
}

// It is its own transpose. `bias` may be null.
FEDTD_PHASE void normalised_sum(const Team& team, Adjacency graph, const float* in, int width, const float* bias,
                                float* out) {
    team.rows(graph.nodes, [=](int node) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        const Lanes scale = graph.scale[node];
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Term{graph.scale[other], in + other * width};
            },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                const Lanes mixed = scale * (scale * load(in + row + column) + sum);
                store(out + row + column, bias ? mixed + load(bias + column) : mixed);
            });
    });
}

// `width` is that of `out`; `in` has twice that. `bias` may be null.
FEDTD_PHASE void mean_plus_own(const Team& team, Adjacency graph, const float* in, int width, const float* bias,
                               float* out) {
    team.rows(graph.nodes, [=](int node) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA { return Term{1, in + int64_t{graph.neighbor(p)} * 2 * width}; },
            [=](int column, Lanes sum) FEDTD_LAMBDA {
                const Lanes mixed = graph.scale[node] * sum + load(in + 2 * row + width + column);
                store(out + row + column, bias ? mixed + load(bias + column) : mixed);
            });
    });
}

FEDTD_PHASE void mean_plus_own_back(const Team& team, Adjacency graph, const float* d_out, int width, float* d_in) {
    team.rows(graph.nodes, [=](int node) FEDTD_LAMBDA {
        const int64_t row = int64_t{node} * width;
        sum_rows(
            graph.begin[node], graph.end[node], width,
            [=](int p) FEDTD_LAMBDA {
                const int64_t other = graph.neighbor(p);
                return Term{graph.scale[other], d_out + other * width};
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
