// From a layer's mixed rows to its output: the activation, a LayerNorm, a residual link and dropout, each if it has
// one.
#pragma once

#include "common/network/staged.h"
#include "common/network/view.h"

namespace fedtd::FEDTD_TARGET {

constexpr float kNormEpsilon = 1e-5f;

// One layer of a pass, as these steps see it.
struct Finish {
    int nodes, units, width;
    bool elu, layer_norm, is_plain_relu;
    Matrix mixed, normalised, inverse_deviation, hidden, d_hidden, d_mixed, skipped;
    const float* norm_vectors;  // gain, then shift
    Remembered<Dropout> dropout;
    float* undropped = nullptr;  // these two are as in Outside
    const float* added_slopes = nullptr;

    FEDTD_DEVICE Finish(const Pass& pass, int l) : Finish(pass, l, pass.layer(l), pass.stage(l)) {}
    FEDTD_DEVICE Finish(const Pass& pass, int l, const Layer& layer, const Stage& stage)
        : nodes(pass.graph.edges.nodes),
          units(layer.units),
          elu(layer.activation == Activation::elu),
          layer_norm(layer.layer_norm),
          is_plain_relu(layer.is_plain_relu()),
          mixed(stage.mixed),
          normalised(layer_norm ? stage.normalised : stage.mixed),
          inverse_deviation(layer_norm ? stage.inverse_deviation : stage.mixed),
          hidden(stage.output),
          d_hidden(stage.d_output),
          d_mixed(stage.d_mixed),
          skipped(layer.skip ? pass.stage(l - layer.skip).output : Matrix{}),
          norm_vectors(pass.tail + layer.norm_weight),
          dropout({pass.key_of_units(l), layer.drops ? pass.dropout_rate : 0}, stage.kept_units) {
        set_width(layer.width());
        if (const Outside* outside = pass.exposure(l))
            undropped = outside->hidden, added_slopes = outside->hidden_slopes;
    }

    FEDTD_DEVICE void set_width(int to) {
        width = mixed.width = normalised.width = hidden.width = d_hidden.width = d_mixed.width = skipped.width = to;
    }

    // `x` is the part of a number that the run computes, as activated() gives it.
    template <class Run>
    FEDTD_DEVICE void emit(int node, int column, Lanes x) const {
        if (skipped.value) x = x + load(Run::plane(skipped) + at(skipped, node, column));
        if (undropped) store(undropped + at(hidden, node, column), x);
        store(Run::plane(hidden) + at(hidden, node, column), dropout.apply(at(hidden, node, column), x));
    }
    // Leaves in d_hidden the slope before dropout, which the norm's own gradient and a residual link need.
    template <class Run>
    FEDTD_DEVICE void undo_dropout(int node) const {
        FEDTD_NO_UNROLL for (int column = 0; column < width; column += kLanes) {
            const int64_t place = at(hidden, node, column);
            const Lanes slope = dropout.apply(place, load(Run::plane(d_hidden) + place));
            store(Run::plane(d_hidden) + place, added_slopes ? slope + load(added_slopes + place) : slope);
        }
    }

    // e^x where x is not positive.
    template <class Run>
    FEDTD_DEVICE typename Run::Number leak(typename Run::Number x) const {
        return exponential(where_positive(value_of(x), Run::constant(0.0f), x));
    }
    template <class Run>
    FEDTD_DEVICE Lanes activated(int node, int column) const {
        const auto x = Run::get(mixed, node, column);
        return Run::part(where_positive(value_of(x), x, elu ? leak<Run>(x) - 1.0f : Run::constant(0.0f)));
    }
    template <class Run>
    FEDTD_DEVICE void emit_back(int node, int column, typename Run::Number d_activated) const {
        const auto x = Run::get(mixed, node, column);
        put<Run>(d_mixed, node, column,
                 elu ? d_activated * leak<Run>(x) : d_activated * where_positive(value_of(x), 1.0f, 0.0f));
    }

    FEDTD_DEVICE Lanes gain(int column) const { return load(norm_vectors + column); }
    FEDTD_DEVICE Lanes shift(int column) const { return load(norm_vectors + width + column); }
    template <class Run>
    FEDTD_DEVICE typename Run::Number unit(int node, int column) const {
        return Run::get(normalised, node, column);
    }
    FEDTD_DEVICE Lanes real(int column) const { return units == width ? Lanes(1.0f) : unpadded(column, units); }
    // Of term(column) over a row's units.
    template <class Term>
    FEDTD_DEVICE auto mean(Term term) const {
        auto sum = term(0);
        FEDTD_NO_UNROLL for (int column = kLanes; column < width; column += kLanes) sum = sum + term(column);
        return fold(sum) * (1.0f / units);
    }
};

// body(layer). The usual norm is compiled apart, as one whose rows have no loops or branches.
template <class Body>
FEDTD_DEVICE void with_usual_sizes(Finish layer, Body body) {
    if (!kCompilesUsualSizes || layer.units != 2 * kLanes || layer.elu) return body(layer);
    layer.elu = false, layer.set_width(layer.units = 2 * kLanes);
    body(layer);
}

// Two numbers for a row, which the stages of a norm hand on.
template <class Run>
struct RowMeans {
    typename Run::Number centre, spread;
};

FEDTD_DEVICE void normalise(const Team& team, const Finish& layer, Plain) {
    using Means = RowMeans<Plain>;
    const auto centred = [&](int node, int column, const Means& means) FEDTD_LAMBDA {
        return (layer.activated<Plain>(node, column) - means.centre) * layer.real(column);
    };
    in_stages<Means>(
        team, layer.nodes,
        [&](int node, Means& means) FEDTD_LAMBDA {
            means.centre = layer.mean([&](int column) FEDTD_LAMBDA { return layer.activated<Plain>(node, column); });
        },
        [&](int node, Means& means) FEDTD_LAMBDA {
            means.spread = layer.mean(
                [&](int column) FEDTD_LAMBDA { return centred(node, column, means) * centred(node, column, means); });
        },
        [&](int, Means& means) FEDTD_LAMBDA { means.spread = reciprocal(square_root(means.spread + kNormEpsilon)); },
        [&](int node, Means& means) FEDTD_LAMBDA {
            FEDTD_NO_UNROLL for (int column = 0; column < layer.width; column += kLanes) {
                const Lanes unit = centred(node, column, means) * means.spread;
                put<Plain>(layer.normalised, node, column, unit);
                layer.emit<Plain>(node, column, unit * layer.gain(column) + layer.shift(column));
            }
            store_uniform(layer.inverse_deviation.value + node, means.spread);
        });
}

// The deviation moves by the mean of normalised * tangent, so no root is taken again.
FEDTD_DEVICE void normalise(const Team& team, const Finish& layer, Tangent) {
    using Means = RowMeans<Plain>;
    in_stages<Means>(
        team, layer.nodes,
        [&](int node, Means& means) FEDTD_LAMBDA {
            const auto moved = [&](int column) FEDTD_LAMBDA { return layer.activated<Tangent>(node, column); };
            means.centre = layer.mean(moved);
            means.spread =
                layer.mean([&](int column) FEDTD_LAMBDA { return layer.unit<Plain>(node, column) * moved(column); });
        },
        [&](int node, Means& means) FEDTD_LAMBDA {
            const Lanes inverse = Plain::get_uniform(layer.inverse_deviation, node);
            FEDTD_NO_UNROLL for (int column = 0; column < layer.width; column += kLanes) {
                const Lanes centred = layer.activated<Tangent>(node, column) - means.centre;
                const Lanes moved =
                    (centred - layer.unit<Plain>(node, column) * means.spread) * inverse * layer.real(column);
                store(layer.normalised.tangent + at(layer.normalised, node, column), moved);
                layer.emit<Tangent>(node, column, moved * layer.gain(column));
            }
            store_uniform(layer.inverse_deviation.tangent + node, 0.0f - inverse * inverse * means.spread);
        });
}

template <class Run>
FEDTD_DEVICE void normalise_back(const Team& team, const Finish& layer) {
    using Means = RowMeans<Run>;
    const auto d_unit = [&](int node, int column)
                            FEDTD_LAMBDA { return Run::get(layer.d_hidden, node, column) * layer.gain(column); };
    in_stages<Means>(
        team, layer.nodes, [&](int node, Means&) FEDTD_LAMBDA { layer.undo_dropout<Run>(node); },
        [&](int node, Means& means) FEDTD_LAMBDA {
            means.centre = layer.mean([&](int column) FEDTD_LAMBDA { return d_unit(node, column); });
            means.spread = layer.mean(
                [&](int column) FEDTD_LAMBDA { return d_unit(node, column) * layer.unit<Run>(node, column); });
        },
        [&](int node, Means& means) FEDTD_LAMBDA {
            const auto inverse = Run::get_uniform(layer.inverse_deviation, node);
            FEDTD_NO_UNROLL for (int column = 0; column < layer.width; column += kLanes) {
                const auto d_centred =
                    d_unit(node, column) - means.centre - layer.unit<Run>(node, column) * means.spread;
                layer.emit_back<Run>(node, column, d_centred * inverse * layer.real(column));
            }
        });
}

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
    if (Run::kTangent && layer.is_plain_relu) return gate(team, layer, layer.hidden.tangent);
    if (!Run::kTangent) layer.dropout.draw(team, at(layer.hidden, layer.nodes));
    if (layer.layer_norm)
        return with_usual_sizes(layer, [&](const Finish& sized) FEDTD_LAMBDA { normalise(team, sized, Run{}); });
    team.rows(layer.nodes, [&](int node) FEDTD_LAMBDA {
        FEDTD_NO_UNROLL for (int column = 0; column < layer.width; column += kLanes)
            layer.emit<Run>(node, column, layer.activated<Run>(node, column));
    });
}

// From d_hidden to d_mixed, which for a plain ReLU share their memory.
template <class Run>
FEDTD_PHASE void activate_back(const Team& team, const Pass& pass, int l) {
    Finish layer(pass, l);
    if (layer.is_plain_relu) {
        if (!layer.added_slopes) return gate(team, layer, Run::plane(layer.d_hidden));
        // Dropout has overwritten the layer's own copy, but a dropped unit gets a slope now too.
        layer.mixed.value = layer.undropped;
    }
    if (layer.layer_norm)
        return with_usual_sizes(layer, [&](const Finish& sized) FEDTD_LAMBDA { normalise_back<Run>(team, sized); });
    in_stages<Stateless>(
        team, layer.nodes, [&](int node, Stateless) FEDTD_LAMBDA { layer.undo_dropout<Run>(node); },
        [&](int node, Stateless) FEDTD_LAMBDA {
            FEDTD_NO_UNROLL for (int column = 0; column < layer.width; column += kLanes)
                layer.emit_back<Run>(node, column, Run::get(layer.d_hidden, node, column));
        });
}

}  // namespace fedtd::FEDTD_TARGET
