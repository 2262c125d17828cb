// The CNN's backward pass. Each group makes its own gradient of the convolutions, and they are then added in order.
#pragma once

#include "common/convnet/backward_dense.h"

namespace fedtd::FEDTD_TARGET::cnn {

FEDTD_ROUTINE void store_sum(float* to, Lanes x) { store_uniform(to, fold(x)); }

// A s A' for the slopes s at one tile's outputs, from the features at `first`. Their lanes lie `step` apart.
FEDTD_ROUTINE void transform_slopes(const Plan& plan, int64_t first, int64_t step, int lanes, int map, int tile,
                                    float* to, int point_step) {
    Lanes slopes[kTileOutputs][kTileOutputs];
    const auto read = [&](const float* from)
                          FEDTD_LAMBDA { return step == 1 ? load(from) : gather(from, step, lanes); };
    FEDTD_UNROLL_FOR_REGISTERS for (int window = 0; window < 4; ++window) {
        const int64_t place = feature_place(plan, map, tile, window / 2, window % 2);
        Lanes slope = 0.0f, winner = 0.0f;
        if (place >= 0)
            slope = read(plan.hidden.unit_slopes + first + place), winner = read(plan.feature_winners + first + place);
        const Unpooled spread(slope, winner);
        FEDTD_UNROLL for (int p = 0; p < 4; ++p) slopes[window / 2 * 2 + p / 2][window % 2 * 2 + p % 2] = spread.at[p];
    }
    transform<OfOutputs>([&](int i, int j) FEDTD_LAMBDA { return slopes[i][j]; },
                         [=](int i, int j, Lanes x)
                             FEDTD_LAMBDA { store(to + (i * kTileInputs + j) * point_step, x); });
}

// The second filters' gradient from some tiles. It sums over samples, so here the lanes hold output maps instead.
FEDTD_ROUTINE void add_second_gradient(const Team& team, const Plan& plan, const Group& group, int first_tile,
                                       float* gradient) {
    constexpr int kInputStep = kNarrowFloats / kPoints, kSlopeStep = kWideFloats / kPoints,
                  kFilters = kFirstMaps * kTaps;
    const int tiles = at_most(plan.tiles - first_tile, kTilesAtOnce);
    const int64_t map_step = int64_t{plan.rows} * plan.columns * plan.padded;
    team.rows(kFirstMaps * tiles, [&](int task) FEDTD_LAMBDA {
        const int map = task / tiles, tile = task % tiles;
        transform_inputs(plan, group, map, first_tile + tile, group.narrow + map * kCasesAtOnce + tile * kLanes,
                         kInputStep);
    });
    for (int first = 0; first < kSecondMaps; first += kLanes) {
        const int maps = kSecondMaps - first;
        team.rows(tiles * kLanes, [&](int task) FEDTD_LAMBDA {
            transform_slopes(plan, group.features + task % kLanes, map_step, maps, first, first_tile + task / kLanes,
                             group.wide + task * kLanes, kSlopeStep);
        });
        multiply_points<kFirstMaps, kInputStep, kCasesAtOnce, 1>(team, group.narrow, group.wide, kSlopeStep,
                                                                 tiles * kLanes, group.products);
        team.rows(kFirstMaps, [&](int map) FEDTD_LAMBDA {
            Lanes taps[kTaps];
            transform<Transposed<OfFilters>>(
                [&](int i, int j)
                    FEDTD_LAMBDA { return load(group.products + (i * kTileInputs + j) * kFirstStep + map * kLanes); },
                [&](int i, int j, Lanes x) FEDTD_LAMBDA { taps[i * kSide + j] = x; });
            float* to = gradient + plan.second_weights + first * kFilters + map * kTaps;
            FEDTD_UNROLL_FOR_REGISTERS for (int tap = 0; tap < kTaps; ++tap) {
                scatter(to + tap, kFilters, maps,
                        first_tile ? gather(to + tap, kFilters, maps) + taps[tap] : taps[tap]);
            }
        });
    }
}

FEDTD_ROUTINE void write_second_bias_gradient(const Team& team, const Plan& plan, const Group& group, float* gradient) {
    const int64_t area = plan.rows * plan.columns;
    team.rows(kSecondMaps, [&](int map) FEDTD_LAMBDA {
        Lanes sum = 0.0f;
        for (int64_t unit = map * area; unit < (map + 1) * area; ++unit)
            sum = sum + load(plan.hidden.unit_slopes + group.features + unit * plan.padded);
        store_sum(gradient + plan.second_bias + map, sum);
    });
}

// Adds one tile's part of the slopes at the first maps. Tiles overlap, so they take turns.
FEDTD_ROUTINE void add_map_slopes(const Team& team, const Plan& plan, const Group& group, int tile) {
    team.rows(kSecondMaps, [&](int map) FEDTD_LAMBDA {
        transform_slopes(plan, group.features, 1, kLanes, map, tile, group.wide + map * kLanes, kSecondStep);
    });
    multiply_points<kFirstMaps, kFilterFloats, kPaddedMaps, 1>(team, group.filters, group.wide, kSecondStep,
                                                               kSecondMaps, group.products);
    team.rows(kFirstMaps, [&](int map) FEDTD_LAMBDA {
        float* corner = group.map_slopes + tile_corner(plan, map, tile);
        const int row_step = plan.map_columns * kLanes;
        transform<Transposed<OfInputs>>(
            [&](int i, int j)
                FEDTD_LAMBDA { return load(group.products + (i * kTileInputs + j) * kFirstStep + map * kLanes); },
            [=](int i, int j, Lanes x) FEDTD_LAMBDA { add_to(corner + i * row_step + j * kLanes, x); });
    });
}

// A task is some rows of one filter. Each lane sums its own sample's part, and the lanes meet only at the end.
FEDTD_ROUTINE void write_first_gradient(const Team& team, const Plan& plan, const Group& group, float* gradient) {
    constexpr int kRows = kAccumulators >= kTaps ? kSide : 1, kParts = kSide / kRows;
    const int row_step = plan.image_columns * kLanes;
    team.rows(kFirstMaps * plan.channels * kParts, [&](int task) FEDTD_LAMBDA {
        const int map = task / kParts / plan.channels, channel = task / kParts % plan.channels,
                  top = task % kParts * kRows;
        Lanes sums[kRows][kSide], bias = 0.0f;
        FEDTD_UNROLL for (int i = 0; i < kRows; ++i) { FEDTD_UNROLL for (int j = 0; j < kSide; ++j) sums[i][j] = 0.0f; }
        int place = map * plan.map_rows * plan.map_columns * kLanes;
        for (int row = 0; row < plan.map_rows; ++row) {
            const float* pixels = group.image + (channel * plan.image_rows + 2 * row + top) * row_step;
            for (int column = 0; column < plan.map_columns; ++column, place += kLanes, pixels += 2 * kLanes) {
                prefetch(group.winners + place + 16 * kLanes);
                const Lanes slope = load(group.map_slopes + place), winner = load(group.winners + place);
                bias = bias + where_positive(winner, slope, 0.0f);
                const Unpooled spread(slope, winner);
                // Pixel by pixel, so that each is loaded once for the four sums that it enters.
                FEDTD_UNROLL for (int y = 0; y <= kRows; ++y) {
                    FEDTD_UNROLL for (int x = 0; x <= kSide; ++x) {
                        const Lanes pixel = load(pixels + y * row_step + x * kLanes);
                        FEDTD_UNROLL for (int p = 0; p < 4; ++p) {
                            const int i = y - p / 2, j = x - p % 2;
                            if (i >= 0 && i < kRows && j >= 0 && j < kSide)
                                sums[i][j] = sums[i][j] + spread.at[p] * pixel;
                        }
                    }
                }
            }
        }
        FEDTD_UNROLL for (int i = 0; i < kRows; ++i) {
            FEDTD_UNROLL for (int j = 0; j < kSide; ++j)
                store_sum(gradient + (task * kRows + i) * kSide + j, sums[i][j]);
        }
        if (channel == 0 && top == 0) store_sum(gradient + plan.first_bias + map, bias);
    });
}

FEDTD_DEVICE void differentiate_convolutions(const Team& team, int job, int seat, const ConvNetBackwardArgs& args) {
    const Group group(args, job, seat);
    float* gradient = args.partial + job * args.partial_floats;
    for (int tile = 0; tile < args.tiles; tile += kTilesAtOnce) add_second_gradient(team, args, group, tile, gradient);
    write_second_bias_gradient(team, args, group, gradient);
    team.rows(args.map_floats / kLanes, [&](int i) FEDTD_LAMBDA { store(group.map_slopes + i * kLanes, 0.0f); });
    for (int tile = 0; tile < args.tiles; ++tile) add_map_slopes(team, args, group, tile);
    write_first_gradient(team, args, group, gradient);
}

// A job is a client.
FEDTD_DEVICE void train_convolutions(const Team& team, int client, int, const ConvNetBackwardArgs& args) {
    const int64_t size = args.hidden.weights;
    team.rows(ceil_div(size, kLanes), [&](int task) FEDTD_LAMBDA {
        const int first = task * kLanes;
        Lanes sum = 0.0f;
        for (int group = 0; group < args.groups; ++group)
            sum = sum + load(args.partial + (client * args.groups + group) * args.partial_floats + first);
        deliver(args, client * args.parameters + first, size - first, sum);
    });
}

inline void backward(const Context& context, const ConvNetBackwardArgs& args) {
    for (const Dense& layer : {args.output, args.hidden}) backward_dense(context, args, layer);
    run_stage<differentiate_convolutions>(context, args.clients * args.groups, args.teams, args);
    run_stage<train_convolutions>(context, args.clients, kAnyTeams, args);
}

}  // namespace fedtd::FEDTD_TARGET::cnn
