// The streams of random numbers under a client's key. ops/energy_reference.py and ops/schedule.py number them alike.
#pragma once

#include "common/network/dual.h"

namespace fedtd::FEDTD_TARGET {

enum ClientStream { kCopies, kSteps, kEpochs };
enum CopyStream { kDroppedEdges, kAddedSources, kAddedTargets, kThinnedFeatures };

// Under the key of a pass.
constexpr int kInputDropout = 0;
FEDTD_DEVICE int attention_dropout(int layer) { return 2 * layer + 1; }
FEDTD_DEVICE int output_dropout(int layer) { return 2 * layer + 2; }

// Inverted dropout, as a factor. The same key and counter give the same factor on the way back.
struct Dropout {
    Key key;
    float rate, scale;

    FEDTD_DEVICE Dropout(Key key, float rate) : key(key), rate(rate), scale(1 / (1 - rate)) {}

    FEDTD_DEVICE Lanes factor(uint32_t counter, uint32_t lane_mask = kLanes - 1) const {
        return rate == 0 ? Lanes(1.0f) : where_positive(rate - uniform_lanes(key, counter, lane_mask), 0.0f, scale);
    }
};

// Where a random permutation of 0 to count - 1 takes `place`. It needs no sort and no memory: a Feistel network
// permutes the next power of four, and is applied again until the value is in range.
FEDTD_DEVICE int permuted(Key key, int place, int count) {
    int half = 2;
    while (int64_t{1} << 2 * half < count) ++half;
    const uint32_t mask = (1u << half) - 1;
    uint32_t value = place;
    do {
        uint32_t left = value >> half, right = value & mask;
        for (uint32_t turn = 0; turn < 4; ++turn) {
            const uint32_t next = left ^ (random_bits(key, 4 * right + turn) & mask);
            left = right, right = next;
        }
        value = left << half | right;
    } while (value >= static_cast<uint32_t>(count));
    return static_cast<int>(value);
}

}  // namespace fedtd::FEDTD_TARGET
