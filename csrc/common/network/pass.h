// A pass through everything above X * W1: forward to the logits, back to the slope of X * W1, and the tail's gradient.
#pragma once

#include "common/network/activation.h"
#include "common/network/attention.h"

namespace fedtd::FEDTD_TARGET {

enum DropoutSite { kInputDropout, kFirstAttentionDropout, kHiddenDropout, kSecondAttentionDropout };

struct Pass {
    const Shape& shape;
    const View& view;
    Adjacency graph;
    const float* tail;
    const float* second_transposed;
    Key key = 0;
    float dropout_rate = 0;

    FEDTD_DEVICE Dropout dropout(DropoutSite site) const { return {derive(key, site), dropout_rate}; }

    FEDTD_DEVICE Layer first() const {
        return {graph,
                view.projected,
                view.mixed,
                view.d_projected,
                view.d_mixed,
                tail + shape.first_vectors(),
                shape.heads,
                &view.attention[0],
                dropout(kFirstAttentionDropout)};
    }
    FEDTD_DEVICE Layer second() const {
        return {graph,
                view.scores,
                view.logits,
                view.d_scores,
                view.d_logits,
                tail + shape.second_vectors(),
                1,
                &view.attention[1],
                dropout(kSecondAttentionDropout)};
    }
    FEDTD_DEVICE Activation activation() const {
        return {graph.nodes,
                shape.hidden,
                shape.attends(),
                shape.layer_norm,
                view.mixed,
                view.normalised,
                view.inverse_deviation,
                view.hidden,
                view.d_hidden,
                view.d_mixed,
                tail + shape.norm_vectors(),
                dropout(kHiddenDropout)};
    }
};

template <class Run>
FEDTD_DEVICE void mix(const Team& team, Mixing mixing, const Layer& layer) {
    if (mixing == Mixing::gat) return attend<Run>(team, layer);
    const float *in = Run::plane(layer.in), *bias = Run::kTangent ? nullptr : layer.vectors;
    if (mixing == Mixing::gcn)
        return normalised_sum(team, layer.graph, in, layer.out.width, bias, Run::plane(layer.out));
    mean_plus_own(team, layer.graph, in, layer.out.width, bias, Run::plane(layer.out));
}

template <class Run>
FEDTD_DEVICE void mix_back(const Team& team, Mixing mixing, const Layer& layer) {
    if (mixing == Mixing::gat) return attend_back<Run>(team, layer);
    const float* d_out = Run::plane(layer.d_out);
    float* d_in = Run::plane(layer.d_in);
    if (mixing == Mixing::gcn) return normalised_sum(team, layer.graph, d_out, layer.out.width, nullptr, d_in);
    mean_plus_own_back(team, layer.graph, d_out, layer.out.width, d_in);
}

FEDTD_DEVICE void transpose_second(const Team& team, const Shape& shape, const float* tail, float* to) {
    transpose(team, tail + shape.second_weights(), shape.second_width(), shape.hidden_width(), to);
}

// From view.projected to view.logits.
template <class Run>
FEDTD_PHASE void forward(const Team& team, const Pass& pass) {
    const View& view = pass.view;
    mix<Run>(team, pass.shape.mixing, pass.first());
    activate<Run>(team, pass.activation());
    multiply(team, {Run::plane(view.hidden), pass.graph.nodes, view.hidden.width, 1}, pass.second_transposed,
             pass.shape.hidden, view.scores.width, Run::plane(view.scores));
    mix<Run>(team, pass.shape.mixing, pass.second());
}

// From view.d_logits to view.d_hidden.
template <class Run>
FEDTD_PHASE void back_to_hidden(const Team& team, const Pass& pass) {
    const View& view = pass.view;
    mix_back<Run>(team, pass.shape.mixing, pass.second());
    multiply(team, {Run::plane(view.d_scores), pass.graph.nodes, view.d_scores.width, 1},
             pass.tail + pass.shape.second_weights(), pass.shape.second_rows(), view.hidden.width,
             Run::plane(view.d_hidden));
    dropout_back<Run>(team, pass.activation());
}

// From view.d_logits to view.d_projected.
template <class Run>
FEDTD_DEVICE void backward(const Team& team, const Pass& pass) {
    back_to_hidden<Run>(team, pass);
    activate_back<Run>(team, pass.activation());
    mix_back<Run>(team, pass.shape.mixing, pass.first());
}

// sums gains the column sums of a * b. An `a` of one Lanes per row is repeated along the row.
template <class Run>
FEDTD_PHASE void add_weighted_sums(const Team& team, Matrix a, Matrix b, PartialSums sums) {
    add_column_sums(team, b.width, sums, [=](int node, int column) FEDTD_LAMBDA {
        return Run::part(Run::get(a, node, a.width == kLanes ? 0 : column) * Run::get(b, node, column));
    });
}

FEDTD_PHASE void add_sums(const Team& team, const float* matrix, int width, PartialSums sums) {
    add_column_sums(team, width, sums,
                    [=](int node, int column) FEDTD_LAMBDA { return load(matrix + int64_t{node} * width + column); });
}

template <class Run>
FEDTD_DEVICE void add_layer_gradient(const Team& team, const Shape& shape, const Layer& layer, PartialSums sums) {
    const int width = layer.out.width;
    add_sums(team, Run::plane(layer.d_out), width, sums);
    if (!shape.attends()) return;
    add_weighted_sums<Run>(team, layer.attention->d_source, layer.in, sums.from(width));
    add_weighted_sums<Run>(team, layer.attention->d_target, layer.in, sums.from(2 * width));
}

template <class Run>
FEDTD_DEVICE void add_norm_gradient(const Team& team, const Pass& pass, PartialSums tail) {
    const View& view = pass.view;
    const PartialSums gain = tail.from(pass.shape.norm_vectors());
    add_weighted_sums<Run>(team, view.d_hidden, view.normalised, gain);
    add_sums(team, Run::plane(view.d_hidden), view.hidden.width, gain.from(view.hidden.width));
}

// After backward().
template <class Run>
FEDTD_PHASE void add_tail_gradient(const Team& team, const Pass& pass, PartialSums tail) {
    const Shape& shape = pass.shape;
    const Matrix &d_scores = pass.view.d_scores, &hidden = pass.view.hidden;
    add_layer_gradient<Run>(team, shape, pass.first(), tail.from(shape.first_vectors()));
    add_layer_gradient<Run>(team, shape, pass.second(), tail.from(shape.second_vectors()));
    if (shape.layer_norm) add_norm_gradient<Run>(team, pass, tail);
    const auto add_second = [&](const float* left, const float* right) {
        add_transposed_product(team, left, d_scores.width, shape.second_rows(), right, hidden.width,
                               tail.from(shape.second_weights()));
    };
    add_second(Run::plane(d_scores), hidden.value);
    if (Run::kTangent) add_second(d_scores.value, hidden.tangent);
}

FEDTD_PHASE void write_unpadded(const Team& team, Matrix from, int nodes, int columns, Span<float> to,
                                int64_t first_row) {
    team.each(to.empty() ? 0 : nodes, [=](int64_t node) FEDTD_LAMBDA {
        for (int column = 0; column < columns; ++column)
            to[(first_row + node) * columns + column] = from.value[node * from.width + column];
    });
}

FEDTD_DEVICE void write_outputs(const Team& team, const Pass& pass, const Outputs& outputs, int64_t first_row) {
    write_unpadded(team, pass.view.logits, pass.graph.nodes, pass.shape.classes, outputs.logits, first_row);
    write_unpadded(team, pass.view.hidden, pass.graph.nodes, pass.shape.hidden, outputs.hidden, first_row);
}

}  // namespace fedtd::FEDTD_TARGET
