// What both passes do with one group of 16 samples.
#pragma once

#include "common/convnet/products.h"
#include "common/convnet/winograd.h"

namespace fedtd::FEDTD_TARGET::cnn {

// `winner` counts the four places from 1, and is 0 where ReLU cut the value off.
struct Pooled {
    Lanes value, winner;
};

// Ties go to the first place, as in torch.
FEDTD_DEVICE Pooled pool(Lanes a, Lanes b, Lanes c, Lanes d, Lanes bias) {
    const Lanes upper = larger(b, a), lower = larger(d, c), value = larger(lower, upper) + bias;
    const Lanes winner =
        where_positive(lower - upper, where_positive(d - c, 4.0f, 3.0f), where_positive(b - a, 2.0f, 1.0f));
    return {larger(0.0f, value), where_positive(value, winner, 0.0f)};
}

// The slope at each of a window's four places.
struct Unpooled {
    Lanes at[4];

    FEDTD_DEVICE Unpooled(Lanes slope, Lanes winner) {
        FEDTD_UNROLL for (int i = 0; i < 4; ++i) at[i] = where_positive(winner - static_cast<float>(i), slope, 0.0f);
        FEDTD_UNROLL for (int i = 0; i < 3; ++i) at[i] = at[i] - at[i + 1];
    }
};

struct Group {
    int client, first_sample;
    const float* filters;
    float *image, *maps, *winners;
    float *narrow, *wide, *products, *map_slopes;  // the team's scratch memory
    int64_t features;                              // where its column starts in an array of features

    FEDTD_DEVICE Group(const Plan& plan, int job, int seat)
        : client(job / plan.groups), first_sample(job % plan.groups * kLanes) {
        const int held = plan.trains ? job : seat;
        filters = plan.filters + int64_t{client} * kPoints * kFilterFloats;
        image = plan.images + held * plan.image_floats;
        maps = plan.maps + held * plan.map_floats;
        winners = plan.winners + held * plan.map_floats;
        narrow = plan.scratch + seat * plan.scratch_floats;
        wide = narrow + kNarrowFloats, products = wide + kWideFloats, map_slopes = products + kProductFloats;
        features = int64_t{client} * plan.hidden.inputs * plan.padded + first_sample;
    }
};

// Where a tile starts in one of the first maps.
FEDTD_DEVICE int tile_corner(const Plan& plan, int map, int tile) {
    const int row = tile / plan.tile_columns * kTileOutputs, column = tile % plan.tile_columns * kTileOutputs;
    return ((map * plan.map_rows + row) * plan.map_columns + column) * kLanes;
}

// Where one of a tile's 2 x 2 pooled outputs lies in a group's features, or -1 if it is padding.
FEDTD_DEVICE int64_t feature_place(const Plan& plan, int map, int tile, int i, int j) {
    const int row = tile / plan.tile_columns * 2 + i, column = tile % plan.tile_columns * 2 + j;
    if (row >= plan.rows || column >= plan.columns) return -1;
    return int64_t{(map * plan.rows + row) * plan.columns + column} * plan.padded;
}

// B' d B for one tile of one of the first maps, to points that lie `step` apart.
FEDTD_ROUTINE void transform_inputs(const Plan& plan, const Group& group, int map, int tile, float* to, int step) {
    const float* corner = group.maps + tile_corner(plan, map, tile);
    const int row_step = plan.map_columns * kLanes;
    transform<OfInputs>([=](int i, int j) FEDTD_LAMBDA { return load(corner + i * row_step + j * kLanes); },
                        [=](int i, int j, Lanes x) FEDTD_LAMBDA { store(to + (i * kTileInputs + j) * step, x); });
}

}  // namespace fedtd::FEDTD_TARGET::cnn
