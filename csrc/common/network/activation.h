// From a layer's mixed rows to its output: the activation, a LayerNorm, a residual link and dropout, each if it has
// one.
#pragma once

#include "common/network/view.h"

namespace fedtd::FEDTD_TARGET {

constexpr float kNormEpsilon = 1e-5f;

// One layer of a pass, as these steps see it.
struct Finish {
    int nodes, units, width;
    bool elu, layer_norm, is_plain_relu;
    Matrix mixed, normalised, inverse_deviation, hidden, d_hidden, d_mixed, skipped;
    const float* norm_vectors;  // gain, then shift
    Dropout dropout;

    FEDTD_DEVICE Finish(const Pass& pass, int l) : Finish(pass, l, pass.layer(l), pass.stage(l)) {}
    FEDTD_DEVICE Finish(const Pass& pass, int l, const Layer& layer, const Stage& stage)
        : nodes(pass.graph.edges.nodes),
          units(layer.units),
          width(layer.width()),
          elu(layer.activation == Activation::elu),
          layer_norm(layer.layer_norm),
          is_plain_relu(layer.is_plain_relu()),
          mixed(stage.mixed),
          normalised(layer_norm ? stage.normalised : stage.mixed),
          inverse_deviation(normalised.from(layer_norm ? width : 0)),
          hidden(stage.output),
          d_hidden(stage.d_output),
          d_mixed(stage.d_mixed),
          skipped(layer.skip ? pass.stage(l - layer.skip).output : Matrix{}),
          norm_vectors(pass.tail + layer.norm_weight),
          dropout(derive(pass.key, output_dropout(l)), layer.drops ? pass.dropout_rate : 0) {
        mixed.width = hidden.width = d_hidden.width = d_mixed.width = skipped.width = width;
    }

    FEDTD_DEVICE Lanes kept(int node, int column) const {
        return dropout.factor(static_cast<uint32_t>(at(hidden, node, column)));
    }
    template <class Run>
    FEDTD_DEVICE void emit(int node, int column, typename Run::Number x) const {
        put<Run>(hidden, node, column, (skipped.value ? x + Run::get(skipped, node, column) : x) * kept(node, column));
    }

    // e^x where x is not positive.
    template <class Run>
    FEDTD_DEVICE typename Run::Number leak(typename Run::Number x) const {
        return exponential(where_positive(value_of(x), Run::constant(0.0f), x));
    }
    template <class Run>
    FEDTD_DEVICE typename Run::Number activated(int node, int column) const {
        const auto x = Run::get(mixed, node, column);
        return where_positive(value_of(x), x, elu ? leak<Run>(x) - 1.0f : Run::constant(0.0f));
    }
    template <class Run>
    FEDTD_DEVICE typename Run::Number slope(int node, int column) const {
        const auto x = Run::get(mixed, node, column);
        return elu ? leak<Run>(x) : Run::constant(where_positive(value_of(x), 1.0f, 0.0f));
    }
};

// ReLU and dropout together pass whatever belongs to a positive hidden unit, be it a tangent or a gradient.
FEDTD_DEVICE void gate(const Team& team, const Finish& layer, float* values) {
    const float* hidden = layer.hidden.value;
    const int width = layer.width;
    const Lanes scale = layer.dropout.scale;
    team.rows(layer.nodes, [=](int node) FEDTD_LAMBDA {
        for (int64_t p = int64_t{node} * width, end = p + width; p < end; p += kLanes)
            store(values + p, where_positive(load(hidden + p), scale * load(values + p), 0.0f));
    });
}

template <class Run>
FEDTD_PHASE void activate(const Team& team, const Pass& pass, int l) {
    const Finish layer(pass, l);
    const int width = layer.width;
    if (layer.is_plain_relu) {
        if constexpr (Run::kTangent) return gate(team, layer, layer.hidden.tangent);
        return team.rows(layer.nodes, [=](int node) FEDTD_LAMBDA {
            for (int column = 0; column < width; column += kLanes) {
                const Lanes x = Plain::get(layer.hidden, node, column);
                put<Plain>(layer.hidden, node, column, where_positive(x, x, 0.0f) * layer.kept(node, column));
            }
        });
    }
    if (!layer.layer_norm) {
        return team.rows(layer.nodes, [&](int node) FEDTD_LAMBDA {
            for (int column = 0; column < width; column += kLanes)
                layer.emit<Run>(node, column, layer.activated<Run>(node, column));
        });
    }
    const Lanes per_unit = 1.0f / layer.units;
    team.rows(layer.nodes, [&](int node) FEDTD_LAMBDA {
        auto sum = Run::constant(0.0f), squares = sum;
        for (int column = 0; column < width; column += kLanes) sum = sum + layer.activated<Run>(node, column);
        const auto mean = fold(sum) * per_unit;
        const auto centred = [&](int column) FEDTD_LAMBDA {
            return (layer.activated<Run>(node, column) - mean) * unpadded(column, layer.units);
        };
        for (int column = 0; column < width; column += kLanes) squares = squares + centred(column) * centred(column);
        const auto inverse_deviation = reciprocal(square_root(fold(squares) * per_unit + kNormEpsilon));
        put<Run>(layer.inverse_deviation, node, 0, inverse_deviation);
        for (int column = 0; column < width; column += kLanes) {
            const auto normalised = centred(column) * inverse_deviation;
            const auto shifted =
                normalised * load(layer.norm_vectors + column) + load(layer.norm_vectors + width + column);
            put<Run>(layer.normalised, node, column, normalised);
            layer.emit<Run>(node, column, shifted);
        }
    });
}

// Leaves in d_hidden the slope before dropout. For a plain ReLU, that is d_mixed already.
template <class Run>
FEDTD_PHASE void dropout_back(const Team& team, const Pass& pass, int l) {
    const Finish layer(pass, l);
    if (layer.is_plain_relu) return gate(team, layer, Run::plane(layer.d_hidden));
    team.rows(layer.nodes, [&](int node) FEDTD_LAMBDA {
        for (int column = 0; column < layer.width; column += kLanes)
            put<Run>(layer.d_hidden, node, column, Run::get(layer.d_hidden, node, column) * layer.kept(node, column));
    });
}

// After dropout_back(), unless the layer is a plain ReLU.
template <class Run>
FEDTD_PHASE void activate_back(const Team& team, const Pass& pass, int l) {
    const Finish layer(pass, l);
    const int width = layer.width;
    const Lanes per_unit = 1.0f / layer.units;
    team.rows(layer.nodes, [&](int node) FEDTD_LAMBDA {
        const auto d_normalised = [&](int column) FEDTD_LAMBDA {
            return Run::get(layer.d_hidden, node, column) * load(layer.norm_vectors + column);
        };
        auto mean = Run::constant(0.0f), alignment = mean;
        if (layer.layer_norm) {
            for (int column = 0; column < width; column += kLanes) {
                mean = mean + d_normalised(column);
                alignment = alignment + d_normalised(column) * Run::get(layer.normalised, node, column);
            }
            mean = fold(mean) * per_unit;
            alignment = fold(alignment) * per_unit;
        }
        for (int column = 0; column < width; column += kLanes) {
            auto d_activated = Run::get(layer.d_hidden, node, column);
            if (layer.layer_norm) {
                d_activated = (d_normalised(column) - mean - Run::get(layer.normalised, node, column) * alignment) *
                              Run::get(layer.inverse_deviation, node) * unpadded(column, layer.units);
            }
            put<Run>(layer.d_mixed, node, column, d_activated * layer.slope<Run>(node, column));
        }
    });
}

}  // namespace fedtd::FEDTD_TARGET
