// A pass through everything above X * W1: forward to the logits, back to the slope of X * W1, and the tail's gradient.
#pragma once

#include "common/network/activation.h"
#include "common/network/attention.h"
#include "common/network/mixing.h"
#include "common/network/readout.h"

namespace fedtd::FEDTD_TARGET {

template <class Run>
FEDTD_DEVICE const float* bias_of(const Pass& pass, int l) {
    return Run::kTangent ? nullptr : pass.tail + pass.layer(l).bias;
}

template <class Run>
FEDTD_DEVICE void mix(const Team& team, const Pass& pass, int l) {
    const Adjacency& graph = pass.graph.edges;
    const Mixing mixing = pass.layer(l).mixing;
    const float *in = Run::plane(pass.stage(l).projected), *bias = bias_of<Run>(pass, l);
    const Matrix& out = pass.stage(l).mixed;
    if (mixing == Mixing::gcn) return sum_with_own<true>(team, graph, in, out.width, bias, Run::plane(out));
    if (mixing == Mixing::sum) return sum_with_own<false>(team, graph, in, out.width, bias, Run::plane(out));
    if (mixing == Mixing::sage) return mean_plus_own(team, graph, in, out.width, bias, Run::plane(out));
    if (mixing == Mixing::gat) attend<Run>(team, pass, l);
}

template <class Run>
FEDTD_DEVICE void mix_back(const Team& team, const Pass& pass, int l) {
    const Adjacency& graph = pass.graph.edges;
    const Mixing mixing = pass.layer(l).mixing;
    const Matrix& d_out = pass.stage(l).d_mixed;
    float* d_in = Run::plane(pass.stage(l).d_projected);
    if (mixing == Mixing::gcn) return sum_with_own<true>(team, graph, Run::plane(d_out), d_out.width, nullptr, d_in);
    if (mixing == Mixing::sum) return sum_with_own<false>(team, graph, Run::plane(d_out), d_out.width, nullptr, d_in);
    if (mixing == Mixing::sage) return mean_plus_own_back(team, graph, Run::plane(d_out), d_out.width, d_in);
    if (mixing == Mixing::gat) attend_back<Run>(team, pass, l);
}

// The padding is zero and stays so.
FEDTD_ROUTINE void transpose_weights(const Team& team, const Shape& shape, const float* tail, float* to,
                                     bool is_first = true) {
    if (is_first) fill_zeros(team, to, shape.tail_size);
    for (int l = 1; l < shape.depth; ++l) {
        const Layer& layer = shape.layers[l];
        transpose(team, tail + layer.weight, layer.projected_width(), layer.input_width(), to + layer.weight,
                  layer.weight_rows());
    }
}

// From the first stage's `projected` to the last one's output, the logits.
template <class Run>
FEDTD_ROUTINE void forward(const Team& team, const Pass& pass) {
    for (int l = 0; l < pass.shape->depth; ++l) {
        if (pass.is_pooled(l)) pool<Run>(team, pass);
        if (const Layer& layer = pass.layer(l); l > 0) {
            multiply(team, Run::plane(pass.input(l)), pass.rows(l), layer.input_width(), pass.transposed + layer.weight,
                     layer.inputs, layer.projected_width(), Run::plane(pass.stage(l).projected),
                     layer.mixing == Mixing::none ? bias_of<Run>(pass, l) : nullptr);
        }
        mix<Run>(team, pass, l);
        if (pass.layer(l).activation != Activation::none) activate<Run>(team, pass, l);
    }
}

// What a residual link adds to the slope of layer l's output, or null.
template <class Run>
FEDTD_DEVICE const float* skipped_slope(const Pass& pass, int l) {
    for (int later = l + 1; later < pass.shape->depth; ++later)
        if (pass.layer(later).skip == later - l) return Run::plane(pass.stage(later).d_output);
    return nullptr;
}

// From the slope of the logits to the first stage's d_projected, or with `norms_only` as far as the norms' gradients
// need.
template <class Run>
FEDTD_ROUTINE void backward(const Team& team, const Pass& pass, bool norms_only = false) {
    for (int l = pass.shape->depth - 1; l >= 0; --l) {
        if (pass.layer(l).activation != Activation::none) activate_back<Run>(team, pass, l);
        if (l == 0 && norms_only) return;
        mix_back<Run>(team, pass, l);
        if (const Layer& layer = pass.layer(l); l > 0) {
            multiply(team, Run::plane(pass.stage(l).d_projected), pass.rows(l), layer.projected_width(),
                     pass.tail + layer.weight, layer.weight_rows(), layer.input_width(), Run::plane(pass.d_input(l)),
                     skipped_slope<Run>(pass, l - 1), layer.input_width());
        }
        if (pass.is_pooled(l)) pool_back<Run>(team, pass);
    }
}

// sums gains the column sums of a * b, as far as b reaches. `a` moves `a_step` columns for each of b's: 0 or 1.
template <class Run>
FEDTD_PHASE void add_weighted_sums(const Team& team, const Matrix& left, int a_column, int a_step, const Matrix& right,
                                   PartialSums sums) {
    const Matrix a = left, b = right;
    add_column_sums(team, b.width, sums, [=](int node, int column) FEDTD_LAMBDA {
        return Run::part(Run::get(a, node, a_column + a_step * column) * Run::get(b, node, column));
    });
}

FEDTD_PHASE void add_sums(const Team& team, const float* matrix, int width, PartialSums sums) {
    add_column_sums(team, width, sums,
                    [=](int node, int column) FEDTD_LAMBDA { return load(matrix + int64_t{node} * width + column); });
}

// The part of `tail` from `offset` on, for sums over layer l's rows.
FEDTD_DEVICE PartialSums sums_for(const Pass& pass, int l, const PartialSums& tail, int offset) {
    const int rows = pass.rows(l), chunks = chunk_count(rows, tail.step);
    return {tail.data + offset, tail.step, chunks, rows};
}

template <class Run>
FEDTD_DEVICE void add_norm_gradient(const Team& team, const Pass& pass, int l, const PartialSums& tail) {
    const Matrix& slope = pass.stage(l).d_output;
    add_weighted_sums<Run>(team, pass.stage(l).normalised, 0, 1, slope,
                           sums_for(pass, l, tail, pass.layer(l).norm_weight));
    add_sums(team, Run::plane(slope), slope.width, sums_for(pass, l, tail, pass.layer(l).norm_weight + slope.width));
}

// After backward().
template <class Run>
FEDTD_ROUTINE void add_tail_gradient(const Team& team, const Pass& pass, const PartialSums& tail) {
    for (int l = 0; l < pass.shape->depth; ++l) {
        const Layer& layer = pass.layer(l);
        const Stage& stage = pass.stage(l);
        add_sums(team, Run::plane(stage.d_mixed), layer.width(), sums_for(pass, l, tail, layer.bias));
        for (int end = 0; end < (layer.attends() ? 2 : 0); ++end) {
            add_weighted_sums<Run>(team, stage.attention, end ? kDTarget : kDSource, 0, stage.projected,
                                   sums_for(pass, l, tail, layer.bias + (1 + end) * layer.width()));
        }
        if (layer.layer_norm) add_norm_gradient<Run>(team, pass, l, tail);
        // The tangent of a product has two terms.
        for (int term = 0; term < (l == 0 ? 0 : Run::kTangent ? 2 : 1); ++term) {
            add_transposed_product(team, term ? stage.d_projected.value : Run::plane(stage.d_projected),
                                   layer.projected_width(), layer.weight_rows(),
                                   term ? pass.input(l).tangent : pass.input(l).value, layer.input_width(),
                                   sums_for(pass, l, tail, layer.weight));
        }
    }
}

FEDTD_PHASE void write_unpadded(const Team& team, const float* from, int width, int rows, int columns, float* to) {
    team.cells(rows, columns, [=](int row, int column) FEDTD_LAMBDA {
        to[int64_t{row} * columns + column] = from[int64_t{row} * width + column];
    });
}

// The hidden units are what the last layer takes in. If it is the only one, the logits stand in.
FEDTD_ROUTINE void write_outputs(const Team& team, const Pass& pass, const Outputs& outputs, int64_t first_row) {
    const int last = pass.shape->depth - 1;
    for (int is_hidden = 0; is_hidden < 2; ++is_hidden) {
        const Span<float>& to = is_hidden ? outputs.hidden : outputs.logits;
        const Matrix& from = is_hidden && last ? pass.input(last) : pass.stage(last).output;
        const int columns = is_hidden && last ? pass.layer(last).inputs : pass.layer(last).units;
        if (!to.empty())
            write_unpadded(team, from.value, from.width, pass.rows(last), columns, &to[first_row * columns]);
    }
}

}  // namespace fedtd::FEDTD_TARGET
