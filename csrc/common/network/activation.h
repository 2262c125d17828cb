// From the first layer's output to the hidden units: ReLU (GAT: ELU), then LayerNorm if there is one, then dropout.
#pragma once

#include "common/network/mixing.h"

namespace fedtd::FEDTD_TARGET {

constexpr float kNormEpsilon = 1e-5f;

struct Activation {
    int nodes, units;
    bool elu, layer_norm;
    Matrix mixed, normalised, inverse_deviation, hidden, d_hidden, d_mixed;
    const float* norm_vectors;  // gain, then shift
    Dropout dropout;

    FEDTD_DEVICE bool is_plain_relu() const { return !elu && !layer_norm; }
    FEDTD_DEVICE Lanes kept(int node, int column) const {
        return dropout.factor(static_cast<uint32_t>(at(hidden, node, column)));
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
FEDTD_PHASE void gate(const Team& team, const Activation& layer, float* values) {
    const float* hidden = layer.hidden.value;
    const int width = layer.hidden.width;
    const Lanes scale = layer.dropout.scale;
    team.rows(layer.nodes, [=](int node) FEDTD_LAMBDA {
        for (int64_t p = int64_t{node} * width, end = p + width; p < end; p += kLanes)
            store(values + p, where_positive(load(hidden + p), scale * load(values + p), 0.0f));
    });
}

template <class Run>
FEDTD_PHASE void activate(const Team& team, Activation layer) {
    const int width = layer.hidden.width;
    if (Run::kTangent && layer.is_plain_relu()) return gate(team, layer, layer.hidden.tangent);
    if (!layer.layer_norm) {
        return team.rows(layer.nodes, [&](int node) FEDTD_LAMBDA {
            for (int column = 0; column < width; column += kLanes)
                put<Run>(layer.hidden, node, column, layer.activated<Run>(node, column) * layer.kept(node, column));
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
            put<Run>(layer.hidden, node, column, shifted * layer.kept(node, column));
        }
    });
}

// Leaves in d_hidden the slope before dropout. For a plain ReLU, that is d_mixed already.
template <class Run>
FEDTD_PHASE void dropout_back(const Team& team, Activation layer) {
    if (layer.is_plain_relu()) return gate(team, layer, Run::plane(layer.d_hidden));
    team.rows(layer.nodes, [&](int node) FEDTD_LAMBDA {
        for (int column = 0; column < layer.hidden.width; column += kLanes)
            put<Run>(layer.d_hidden, node, column, Run::get(layer.d_hidden, node, column) * layer.kept(node, column));
    });
}

template <class Run>
FEDTD_PHASE void activate_back(const Team& team, Activation layer) {
    if (layer.is_plain_relu()) return;
    const int width = layer.hidden.width;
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
