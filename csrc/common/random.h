// Counter-based random numbers: a draw depends on its key and its counter alone, so no order of work can change it.
// ops/random.py is the same in NumPy.
#pragma once

#include "common/kernel.h"

namespace fedtd {

using Key = uint64_t;

// The key of a sub-stream: one SplitMix64 step.
FEDTD_INLINE Key derive(Key key, uint64_t number) {
    key += (number + 1) * 0x9E3779B97F4A7C15ull;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9ull;
    key = (key ^ key >> 27) * 0x94D049BB133111EBull;
    return key ^ key >> 31;
}

// `Bits` is uint32_t or a vector of them. The constants are those of Wellons' "lowbias32" hash.
template <class Bits>
FEDTD_INLINE Bits scramble(Bits x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
}

template <class Bits>
FEDTD_INLINE Bits random_bits(Key key, Bits counter) {
    return scramble(scramble(counter ^ static_cast<uint32_t>(key)) + static_cast<uint32_t>(key >> 32));
}

constexpr float kUniformStep = 1.0f / (1 << 24);

// In [0, 1).
FEDTD_INLINE float uniform(Key key, uint32_t counter) {
    return static_cast<float>(static_cast<int>(random_bits(key, counter) >> 8)) * kUniformStep;
}

FEDTD_INLINE int random_below(Key key, uint32_t counter, int limit) {
    return static_cast<int>(uint64_t{random_bits(key, counter)} * static_cast<uint32_t>(limit) >> 32);
}

}  // namespace fedtd
