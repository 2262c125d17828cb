// The study's CNN, forward and backward, on one batch for each of several clients:
//
//     image -> 5 x 5 convolution to 20 maps, 2 x 2 maxima, ReLU -> the same to 50 maps -> 500 units, ReLU -> logits
//
// The loss lies between the two kernels, so any loss will do. Weights are read where torch's module has them.
//
// A Lanes holds one value of 16 samples, a *group*, so no layer's width is padded. Every sum runs in an order that the
// shapes fix, and the number of workers changes no bit.
#pragma once

#include <initializer_list>

#include "common/network/shape.h"

namespace fedtd {
namespace convnet {

constexpr int kSide = 5, kTaps = kSide * kSide, kFirstMaps = 20, kSecondMaps = 50, kHidden = 500;
// The second convolution makes a tile of 4 x 4 outputs from 8 x 8 inputs, by one product at each of 64 points.
constexpr int kTileOutputs = 4, kTileInputs = 8, kPoints = kTileInputs * kTileInputs;
constexpr int kPaddedMaps = ceil_div(kSecondMaps, kLanes) * kLanes;
constexpr int kFilterFloats = kFirstMaps * kPaddedMaps;  // at one point

// A team's scratch memory holds up to kTilesAtOnce tiles. A spare Lanes keeps the points out of each other's cache
// sets.
constexpr int kTilesAtOnce = 4, kCasesAtOnce = kTilesAtOnce * kLanes;
constexpr int kNarrowFloats = kPoints * (kFirstMaps * kCasesAtOnce + kLanes);
constexpr int kWideFloats = kPoints * (kCasesAtOnce + 1) * kLanes;
constexpr int kProductFloats = kPoints * (kFirstMaps + 1) * kLanes;

// Each array is clients x its units x Plan::padded, but `transposed`, which is clients x Plan::padded x `whole_inputs`.
struct Dense {
    int inputs, whole_inputs, outputs;
    int64_t weights;  // in a model; the bias follows
    bool is_rectified;
    float *units, *results, *transposed, *unit_slopes;
    const float *slopes, *added_unit_slopes;
};

struct Plan {
    int channels, height, width, classes, clients, samples;
    bool trains;  // the forward pass keeps what the backward pass needs
    int teams;    // at most so many work at once on the convolutions

    // Sides, from the last maps back to the image. All but the last are padded to whole tiles.
    int rows, columns, tile_columns, tiles, map_rows, map_columns, image_rows, image_columns;
    int groups, padded;
    int first_bias, second_weights, second_bias;
    int64_t parameters;
    int64_t image_floats, map_floats, partial_floats, scratch_floats;  // of a group

    float* filters;                    // clients x kPoints x kFirstMaps x kPaddedMaps
    float *images, *maps, *winners;    // for each group, or without `trains` for each team
    float *feature_winners, *partial;  // `partial` is each group's gradient of the convolutions
    float* scratch;
    Dense hidden, output;

    // Fills in all that follows from the first eight fields, and returns how many floats of `memory` that takes.
    int64_t lay_out(float* memory) {
        rows = ((height - 4) / 2 - 4) / 2, columns = ((width - 4) / 2 - 4) / 2;
        tile_columns = ceil_div(columns, 2), tiles = ceil_div(rows, 2) * tile_columns;
        map_rows = kTileOutputs * ceil_div(rows, 2) + 4, map_columns = kTileOutputs * tile_columns + 4;
        image_rows = 2 * map_rows + 4, image_columns = 2 * map_columns + 4;
        groups = ceil_div(samples, kLanes), padded = groups * kLanes;
        first_bias = kFirstMaps * channels * kTaps, second_weights = first_bias + kFirstMaps;
        second_bias = second_weights + kSecondMaps * kFirstMaps * kTaps;
        hidden = dense(kSecondMaps * rows * columns, kHidden, second_bias + kSecondMaps, true);
        output = dense(kHidden, classes, hidden.weights + int64_t{kHidden} * (hidden.inputs + 1), false);
        parameters = output.weights + int64_t{classes} * (kHidden + 1);
        image_floats = int64_t{channels} * image_rows * image_columns * kLanes;
        map_floats = int64_t{kFirstMaps} * map_rows * map_columns * kLanes;
        partial_floats = ceil_div(hidden.weights, kLanes) * kLanes;
        scratch_floats = kNarrowFloats + kWideFloats + kProductFloats + map_floats;

        int64_t used = 0;
        const auto take = [&](int64_t floats) {
            float* start = memory ? memory + used : nullptr;
            used += ceil_div(floats, kLanes) * kLanes;
            return start;
        };
        const int64_t cases = int64_t{clients} * padded, held = trains ? cases / kLanes : teams;
        filters = take(int64_t{clients} * kPoints * kFilterFloats);
        images = take(held * image_floats), maps = take(held * map_floats), winners = take(held * map_floats);
        hidden.units = take(cases * hidden.inputs), feature_winners = take(cases * hidden.inputs);
        scratch = take(teams * scratch_floats);
        if (!trains) return used;
        partial = take(held * partial_floats);
        for (Dense* layer : {&hidden, &output}) {
            layer->transposed = take(cases * layer->whole_inputs);
            layer->unit_slopes = take(cases * layer->inputs);
        }
        hidden.slopes = output.unit_slopes;
        return used;
    }

private:
    static Dense dense(int inputs, int outputs, int64_t weights, bool is_rectified) {
        Dense layer{};
        layer.inputs = inputs, layer.whole_inputs = ceil_div(inputs, kLanes) * kLanes, layer.outputs = outputs;
        layer.weights = weights, layer.is_rectified = is_rectified;
        return layer;
    }
};

}  // namespace convnet

struct ConvNetForwardArgs : convnet::Plan {
    Span<const float> weights;  // clients x parameters
    Span<const float> inputs;   // clients x samples x channels x height x width
    // On request, the layers' outputs before pooling and ReLU. The first two are clients x samples x maps x rows x
    // columns, for sides that are multiples of 4, where pooling drops nothing. The last is laid out as
    // `hidden.results`.
    float *first_sums = nullptr, *second_sums = nullptr, *hidden_sums = nullptr;
};

struct ConvNetBackwardArgs : convnet::Plan {
    Span<float> weights;
    // With `steps`, these are SGD's velocities instead, and the weights move as each gradient is summed.
    Span<float> gradients;
    bool steps;
    float learning_rate, momentum, weight_decay;
};

FEDTD_DECLARE_KERNEL(convnet_forward, ConvNetForwardArgs);
FEDTD_DECLARE_KERNEL(convnet_backward, ConvNetBackwardArgs);

}  // namespace fedtd
