// The CNN's forward pass. Each convolution is pooled and rectified before it reaches memory.
#pragma once

#include "common/convnet/group.h"

namespace fedtd::FEDTD_TARGET::cnn {

// G w G' for the second convolution, with its output maps in the lanes. A job is one input map of one client.
FEDTD_DEVICE void transform_filters(const Team& team, int job, int, const ConvNetForwardArgs& args) {
    const int client = job / kFirstMaps, map = job % kFirstMaps;
    team.rows(kPaddedMaps / kLanes, [&](int task) FEDTD_LAMBDA {
        const int first = task * kLanes;
        const float* from =
            &args.weights[client * args.parameters + args.second_weights + (first * kFirstMaps + map) * kTaps];
        float* to = args.filters + int64_t{client} * kPoints * kFilterFloats + map * kPaddedMaps + first;
        transform<OfFilters>(
            [=](int i, int j)
                FEDTD_LAMBDA { return gather(from + i * kSide + j, kFirstMaps * kTaps, kSecondMaps - first); },
            [=](int i, int j, Lanes x) FEDTD_LAMBDA { store(to + (i * kTileInputs + j) * kFilterFloats, x); });
    });
}

// Puts the samples into the lanes. What the tiles need beyond the image, or the batch, is zero.
FEDTD_ROUTINE void read_images(const Team& team, const ConvNetForwardArgs& args, const Group& group) {
    const int pixels = args.channels * args.height * args.width;
    const float* images = &args.inputs[(int64_t{group.client} * args.samples + group.first_sample) * pixels];
    team.rows(args.channels * args.image_rows, [&](int task) FEDTD_LAMBDA {
        const int channel = task / args.image_rows, row = task % args.image_rows;
        for (int column = 0; column < args.image_columns; ++column) {
            Lanes x = 0.0f;
            if (row < args.height && column < args.width)
                x = gather(images + (channel * args.height + row) * args.width + column, pixels,
                           args.samples - group.first_sample);
            store(group.image + (task * args.image_columns + column) * kLanes, x);
        }
    });
}

// Writes one value of each of the group's samples, which lie `width` apart in `sums`.
FEDTD_DEVICE void record(const ConvNetForwardArgs& args, const Group& group, float* sums, int width, int place,
                         Lanes x) {
    const int64_t sample = int64_t{group.client} * args.samples + group.first_sample;
    scatter(sums + sample * width + place, width, args.samples - group.first_sample, x);
}

// With so few input channels, the plain sum is cheaper than Winograd's transforms.
template <bool Records>
FEDTD_ROUTINE void convolve_first(const Team& team, const ConvNetForwardArgs& args, const Group& group) {
    constexpr int kMaps = kAccumulators >= 20 ? 5 : 1;
    const float* weights = &args.weights[group.client * args.parameters];
    const int row_step = args.image_columns * kLanes, filter = args.channels * kTaps;
    team.rows(kFirstMaps / kMaps * args.map_rows, [&](int task) FEDTD_LAMBDA {
        const int first = task / args.map_rows * kMaps, row = task % args.map_rows;
        for (int column = 0; column < args.map_columns; ++column) {
            Lanes sums[kMaps][4];
            FEDTD_UNROLL for (int m = 0; m < kMaps; ++m) sums[m][0] = sums[m][1] = sums[m][2] = sums[m][3] = 0.0f;
            for (int channel = 0; channel < args.channels; ++channel) {
                const float* pixels =
                    group.image + (channel * args.image_rows + 2 * row) * row_step + 2 * column * kLanes;
                const float* taps = weights + first * filter + channel * kTaps;
                FEDTD_NO_UNROLL for (int i = 0; i < kSide; ++i, pixels += row_step, taps += kSide) {
                    FEDTD_UNROLL for (int j = 0; j < kSide; ++j) {
                        FEDTD_UNROLL for (int m = 0; m < kMaps; ++m) {
                            const Lanes tap = taps[m * filter + j];
                            FEDTD_UNROLL for (int p = 0; p < 4; ++p) sums[m][p] =
                                sums[m][p] + tap * load(pixels + p / 2 * row_step + (j + p % 2) * kLanes);
                        }
                    }
                }
            }
            FEDTD_UNROLL for (int m = 0; m < kMaps; ++m) {
                const Pooled best =
                    pool(sums[m][0], sums[m][1], sums[m][2], sums[m][3], weights[args.first_bias + first + m]);
                const int place = (((first + m) * args.map_rows + row) * args.map_columns + column) * kLanes;
                store(group.maps + place, best.value);
                if (args.trains) store(group.winners + place, best.winner);
                if constexpr (Records) {
                    const int rows = args.height - 4, columns = args.width - 4;
                    if (2 * row >= rows || 2 * column >= columns) continue;
                    const int corner = ((first + m) * rows + 2 * row) * columns + 2 * column;
                    FEDTD_UNROLL for (int p = 0; p < 4; ++p) {
                        record(args, group, args.first_sums, kFirstMaps * rows * columns,
                               corner + p / 2 * columns + p % 2, sums[m][p] + weights[args.first_bias + first + m]);
                    }
                }
            }
        }
    });
}

// One tile at a time, so that its 64 products stay in a core's own cache.
template <bool Records>
FEDTD_ROUTINE void convolve_second(const Team& team, const ConvNetForwardArgs& args, const Group& group, int tile) {
    team.rows(kFirstMaps, [&](int map) FEDTD_LAMBDA {
        transform_inputs(args, group, map, tile, group.narrow + map * kLanes, kFirstStep);
    });
    multiply_points<kSecondMaps, kFilterFloats, 1, kPaddedMaps>(team, group.filters, group.narrow, kFirstStep,
                                                                kFirstMaps, group.wide);
    team.rows(kSecondMaps, [&](int map) FEDTD_LAMBDA {
        Lanes outputs[kTileOutputs][kTileOutputs];
        transform<Transposed<OfOutputs>>(
            [&](int i, int j)
                FEDTD_LAMBDA { return load(group.wide + (i * kTileInputs + j) * kSecondStep + map * kLanes); },
            [&](int i, int j, Lanes x) FEDTD_LAMBDA { outputs[i][j] = x; });
        const float bias = args.weights[group.client * args.parameters + args.second_bias + map];
        FEDTD_UNROLL_FOR_REGISTERS for (int window = 0; window < 4; ++window) {
            const int64_t place = feature_place(args, map, tile, window / 2, window % 2);
            if (place < 0) continue;
            const int i = window / 2 * 2, j = window % 2 * 2;
            const Pooled best = pool(outputs[i][j], outputs[i][j + 1], outputs[i + 1][j], outputs[i + 1][j + 1], bias);
            store(args.hidden.units + group.features + place, best.value);
            if (args.trains) store(args.feature_winners + group.features + place, best.winner);
            if constexpr (Records) {
                const int row = tile / args.tile_columns * kTileOutputs + i, columns = 2 * args.columns;
                const int corner = (map * 2 * args.rows + row) * columns + tile % args.tile_columns * kTileOutputs + j;
                FEDTD_UNROLL for (int p = 0; p < 4; ++p) {
                    record(args, group, args.second_sums, 4 * args.hidden.inputs, corner + p / 2 * columns + p % 2,
                           outputs[i + p / 2][j + p % 2] + bias);
                }
            }
        }
    });
}

template <bool Records>
FEDTD_DEVICE void convolve(const Team& team, int job, int seat, const ConvNetForwardArgs& args) {
    const Group group(args, job, seat);
    read_images(team, args, group);
    convolve_first<Records>(team, args, group);
    for (int tile = 0; tile < args.tiles; ++tile) convolve_second<Records>(team, args, group, tile);
}

FEDTD_DEVICE void apply_dense(const Team& team, int number, int, const ConvNetForwardArgs& args, const Dense& layer) {
    const DenseJob job(number, layer.outputs, args.padded);
    const int64_t padded = args.padded, inputs = layer.inputs;
    const float *weights = &args.weights[job.client * args.parameters + layer.weights],
                *bias = weights + inputs * layer.outputs;
    const float* units = layer.units + job.client * inputs * padded + job.first_sample;
    float* results = layer.results + job.client * padded * layer.outputs + job.first_sample;
    team.rows(job.bands, [&](int task) FEDTD_LAMBDA {
        const int first = job.first_row + task * kBandRows;
        const float* ahead = weights + (first + kBandRows) * inputs;
        multiply_band(
            {weights + first * inputs, inputs, 1, units, padded, layer.inputs}, layer.outputs - first, 0, job.samples,
            [&]() FEDTD_LAMBDA { prefetch(ahead += kBandRows); },
            [&](int row, int column, Lanes sum) FEDTD_LAMBDA {
                sum = sum + bias[first + row];
                store(results + (first + row) * padded + column, layer.is_rectified ? larger(0.0f, sum) : sum);
            });
    });
}

inline void forward(const Context& context, const ConvNetForwardArgs& args) {
    run_stage<transform_filters>(context, args.clients * kFirstMaps, kAnyTeams, args);
    if (args.hidden_sums) {
        run_stage<convolve<true>>(context, args.clients * args.groups, args.teams, args);
        Dense plain = args.hidden;
        plain.is_rectified = false, plain.results = args.hidden_sums;
        run_stage<apply_dense>(context, DenseJob::count(args, kHidden, args.padded), kAnyTeams, args, plain);
    } else {
        run_stage<convolve<false>>(context, args.clients * args.groups, args.teams, args);
    }
    for (const Dense& layer : {args.hidden, args.output})
        run_stage<apply_dense>(context, DenseJob::count(args, layer.outputs, args.padded), kAnyTeams, args, layer);
}

}  // namespace fedtd::FEDTD_TARGET::cnn
