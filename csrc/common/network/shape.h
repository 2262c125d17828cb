// A network as a list of layers. ops/fused/packing.py fills it in, and alone decides where each parameter lies.
//
// A model is W1 (features x the first layer's projected width), then a tail with all else. Widths are padded with zeros
// to whole Lanes.
#pragma once

#include "common/kernel.h"

namespace fedtd {

constexpr int kLanes = 16;
// Eight rounds of GIN, of two layers each, and the one after a readout.
constexpr int kMaxLayers = 17;

FEDTD_INLINE constexpr int padded(int width) { return (width + kLanes - 1) & -kLanes; }

enum class Mixing { gcn, sage, gat, sum, none };
enum class Activation { none, relu, elu };
enum class Readout { node, sum, mean, max };

// ops.network.Layer.
struct Layer {
    Mixing mixing;
    Activation activation;
    int inputs, units, heads, skip;
    bool layer_norm, drops;
    // Offsets in the tail: of the weights (projected_width x input_width; the first layer's are W1); of the bias, after
    // which come GAT's source and target attention; and of the norm's gain, after which comes its shift.
    int weight, bias, norm_weight;

    FEDTD_INLINE bool attends() const { return mixing == Mixing::gat; }
    FEDTD_INLINE int width() const { return padded(units); }
    FEDTD_INLINE int input_width() const { return padded(inputs); }
    // GraphSAGE projects twice: what a node sends to its neighbours, then what it keeps.
    FEDTD_INLINE int projected_width() const { return (mixing == Mixing::sage ? 2 : 1) * width(); }
    // The rows of the weights that are not trailing padding.
    FEDTD_INLINE int weight_rows() const { return projected_width() - width() + units; }
    // Then the output alone tells the slope, so the layer can work in place.
    FEDTD_INLINE bool is_plain_relu() const { return activation == Activation::relu && !layer_norm && !skip; }
};

struct Shape {
    int depth, tail_size;
    Readout readout;  // pools the input of the last layer
    float dropout;
    Layer layers[kMaxLayers];

    FEDTD_INLINE const Layer& first() const { return layers[0]; }
    FEDTD_INLINE const Layer& last() const { return layers[depth - 1]; }
    FEDTD_INLINE bool pools() const { return readout != Readout::node; }
    FEDTD_INLINE bool drops_inputs() const { return first().attends() && dropout > 0; }
    FEDTD_INLINE int features() const { return first().inputs; }
    FEDTD_INLINE int classes() const { return last().units; }
    FEDTD_INLINE int first_width() const { return first().projected_width(); }
    FEDTD_INLINE int64_t first_size() const { return int64_t{features()} * first_width(); }
    FEDTD_INLINE int64_t size() const { return first_size() + tail_size; }
};

}  // namespace fedtd
