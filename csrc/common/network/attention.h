// GAT's mixing: out[i] = bias + the sum, over i and its neighbours j, of softmax_j(leaky(source[j] + target[i])) in[j].
//
// Column c belongs to head c mod heads, and heads divides 16, so one Lanes of weights fits every Lanes of a row.
// Nothing is stored per edge: the way back computes each weight again from four numbers per node. Where no
// tangents follow, the CPU takes the quicker route of cpu/messages.h.
#pragma once

#include "common/network/view.h"

namespace fedtd::FEDTD_TARGET {

constexpr float kLeakySlope = 0.2f;

// One layer of a pass, as attention sees it. `vectors` is its bias, then its source and its target attention.
struct Attention {
    Adjacency graph;
    Matrix in, out, d_in, d_out, nodes;
    const float* vectors;
    int heads;
    Dropout dropout;

    FEDTD_DEVICE Attention(const Pass& pass, int l)
        : graph(pass.graph.edges),
          in(pass.stage(l).projected),
          out(pass.stage(l).mixed),
          d_in(pass.stage(l).d_projected),
          d_out(pass.stage(l).d_mixed),
          nodes(pass.stage(l).attention),
          vectors(pass.tail + pass.layer(l).bias),
          heads(pass.layer(l).heads),
          dropout(pass.dropout(attention_dropout(l))) {
        // Says what the compiler cannot know, and so saves a GPU some registers.
        out.width = d_in.width = d_out.width = in.width, nodes.width = kAttentionWidth;
    }
};

FEDTD_DEVICE Lanes leaky_slope(Lanes score) { return where_positive(score, 1.0f, kLeakySlope); }

template <class Body>
FEDTD_DEVICE void for_self_and_neighbors(const Adjacency& graph, int node, Body body) {
    FEDTD_NO_UNROLL for (int p = graph.begin[node] - 1, first = p + 1, end = graph.end[node]; p < end; ++p)
        body(p < first ? node : graph.neighbor(p));
}

// The message from one node to another.
template <class Run>
struct Message {
    typename Run::Number unnormalised;
    Lanes slope;

    FEDTD_DEVICE Message(const Matrix& nodes, int from, int to, Lanes peak) {
        const auto score = Run::get(nodes, from, kSource) + Run::get(nodes, to, kTarget);
        slope = leaky_slope(value_of(score));
        unnormalised = exponential(score * slope - peak);
    }
};

FEDTD_DEVICE uint32_t message_number(const Adjacency& graph, int from, int to) {
    return static_cast<uint32_t>(to) * static_cast<uint32_t>(graph.nodes) + from;
}

FEDTD_DEVICE Lanes message_dropout(const Attention& layer, int from, int to) {
    return layer.dropout.factor(message_number(layer.graph, from, to) * kLanes, layer.heads - 1);
}

// Per head, the inner product of two rows.
template <class Run>
FEDTD_DEVICE typename Run::Number head_products(const Matrix& a, int a_row, const Matrix& b, int b_row, int heads) {
    auto total = Run::constant(0.0f);
    FEDTD_NO_UNROLL for (int column = 0; column < a.width; column += kLanes) total =
        total + Run::get(a, a_row, column) * Run::get(b, b_row, column);
    return fold(total, heads);
}

// In cpu/messages.h.
void attend_by_messages(const Team& team, const Pass& pass, int l);
void attend_back_by_messages(const Team& team, const Pass& pass, int l);

template <class Run>
FEDTD_PHASE void attend(const Team& team, const Pass& pass, int l) {
    if constexpr (kListsMessages) {
        if (pass.graph.edges.has_messages()) return attend_by_messages(team, pass, l);
    }
    const Attention layer(pass, l);
    const Matrix nodes = layer.nodes;
    const int width = layer.in.width;
    team.rows(layer.graph.nodes, [&](int node) FEDTD_LAMBDA {
        auto source = Run::constant(0.0f), target = source;
        FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes) {
            source = source + Run::get(layer.in, node, column) * load(layer.vectors + width + column);
            target = target + Run::get(layer.in, node, column) * load(layer.vectors + 2 * width + column);
        }
        put<Run>(nodes, node, kSource, fold(source, layer.heads));
        put<Run>(nodes, node, kTarget, fold(target, layer.heads));
    });
    team.rows(layer.graph.nodes, [&](int node) FEDTD_LAMBDA {
        Lanes peak = Plain::get(nodes, node, kSource);
        for_self_and_neighbors(layer.graph, node,
                               [&](int other) FEDTD_LAMBDA { peak = larger(peak, Plain::get(nodes, other, kSource)); });
        peak = peak + Plain::get(nodes, node, kTarget);
        peak = peak * leaky_slope(peak);
        put<Plain>(nodes, node, kPeak, peak);

        auto total = Run::constant(0.0f);
        for_self_and_neighbors(layer.graph, node, [&](int other) FEDTD_LAMBDA {
            total = total + Message<Run>(nodes, other, node, peak).unnormalised;
        });
        const auto inverse_total = reciprocal(total);
        put<Run>(nodes, node, kInverseTotal, inverse_total);

        float* out = Run::plane(layer.out) + at(layer.out, node);
        FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes)
            store(out + column, Run::part(Run::constant(load(layer.vectors + column))));
        for_self_and_neighbors(layer.graph, node, [&](int other) FEDTD_LAMBDA {
            const auto weight = Message<Run>(nodes, other, node, peak).unnormalised * inverse_total *
                                message_dropout(layer, other, node);
            FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes)
                add_to(out + column, Run::part(weight * Run::get(layer.in, other, column)));
        });
    });
}

template <class Run>
FEDTD_PHASE void attend_back(const Team& team, const Pass& pass, int l) {
    if constexpr (kListsMessages) {
        if (pass.graph.edges.has_messages()) return attend_back_by_messages(team, pass, l);
    }
    const Attention layer(pass, l);
    const Matrix nodes = layer.nodes;
    const int width = layer.in.width;
    // A softmax's slope needs the weighted mean of the slopes of its weights. That is d_out . (out - bias).
    team.rows(layer.graph.nodes, [&](int node) FEDTD_LAMBDA {
        auto total = Run::constant(0.0f);
        FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes) {
            const auto mixed = Run::get(layer.out, node, column) - load(layer.vectors + column);
            total = total + Run::get(layer.d_out, node, column) * mixed;
        }
        put<Run>(nodes, node, kAgreement, fold(total, layer.heads));
    });
    team.rows(layer.graph.nodes, [&](int node) FEDTD_LAMBDA {
        float* d_in = Run::plane(layer.d_in) + at(layer.d_in, node);
        FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes) store(d_in + column, 0.0f);
        auto d_source = Run::constant(0.0f), d_target = d_source;
        // Adds the slope of the message's score to `d_score`, and returns its weight.
        const auto retrace = [&](int from, int to, typename Run::Number& d_score) FEDTD_LAMBDA {
            const Message<Run> message(nodes, from, to, Plain::get(nodes, to, kPeak));
            const auto share = message.unnormalised * Run::get(nodes, to, kInverseTotal);
            const Lanes kept = message_dropout(layer, from, to);
            const auto d_share = head_products<Run>(layer.d_out, to, layer.in, from, layer.heads) * kept;
            d_score = d_score + share * (d_share - Run::get(nodes, to, kAgreement)) * message.slope;
            return share * kept;
        };
        for_self_and_neighbors(layer.graph, node, [&](int other) FEDTD_LAMBDA {
            retrace(other, node, d_target);
            const auto weight = retrace(node, other, d_source);
            FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes)
                add_to(d_in + column, Run::part(weight * Run::get(layer.d_out, other, column)));
        });
        FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes) {
            add_to(d_in + column, Run::part(d_source * load(layer.vectors + width + column) +
                                            d_target * load(layer.vectors + 2 * width + column)));
        }
        put<Run>(nodes, node, kDSource, d_source);
        put<Run>(nodes, node, kDTarget, d_target);
    });
}

}  // namespace fedtd::FEDTD_TARGET
