// Dropout's draws as flags, a bit each, which cost far less to read than to draw again.
#pragma once

#include "cpu/team.h"

namespace fedtd::FEDTD_TARGET {

// Bit l belongs to lane l. An array of them may lie in the workspace's floats.
typedef uint16_t Flags __attribute__((may_alias));

// A draw is a long chain of steps, and the processor overlaps chains well only if their steps alternate.
constexpr int kDrawnRegisters = 4, kDrawnAtOnce = kDrawnRegisters * kRegisterFloats;

struct Counters {
    RegisterBits part[kDrawnRegisters];
};

#define FEDTD_COUNTERS_OPERATOR(op)                                                        \
    FEDTD_DEVICE Counters operator op(Counters a, uint32_t b) {                            \
        FEDTD_UNROLL for (int r = 0; r < kDrawnRegisters; ++r) a.part[r] = a.part[r] op b; \
        return a;                                                                          \
    }
FEDTD_COUNTERS_OPERATOR(+)
FEDTD_COUNTERS_OPERATOR(*)
FEDTD_COUNTERS_OPERATOR(^)
FEDTD_COUNTERS_OPERATOR(>>)
#undef FEDTD_COUNTERS_OPERATOR

FEDTD_DEVICE Counters operator^(Counters a, Counters b) {
    FEDTD_UNROLL for (int r = 0; r < kDrawnRegisters; ++r) a.part[r] ^= b.part[r];
    return a;
}

// Flag i, for i below `count`, becomes whether uniform(key, its counter) >= rate. counters(i) gives a register of them
// from the i-th on. Both counters and flags run on to a multiple of kDrawnAtOnce.
template <class CountersFrom>
FEDTD_DEVICE void draw_flags(const Team& team, Key key, float rate, int64_t count, CountersFrom counters,
                             Flags* flags) {
    const auto least = static_cast<int>(std::ceil(rate / kUniformStep));
    team.each(ceil_div(count, kDrawnAtOnce), [=](int64_t group) FEDTD_LAMBDA {
        // Not one wide word: GCC 12 may spill an AVX-512 mask as 16 bits, and read it back widened with garbage.
        uint16_t kept[kDrawnAtOnce / kLanes] = {};
        if (least > 0) {
            Counters x;
            FEDTD_UNROLL for (int r = 0; r < kDrawnRegisters; ++r) x.part[r] =
                counters(group * kDrawnAtOnce + r * kRegisterFloats);
            x = random_bits(key, x) >> 8;
            FEDTD_UNROLL for (int r = 0; r < kDrawnRegisters; ++r) kept[r / kRegisters] |=
                lanes_at_least((RegisterInts)x.part[r], least) << r % kRegisters * kRegisterFloats;
        } else {
            std::memset(kept, 0xff, sizeof kept);
        }
        FEDTD_UNROLL for (int i = 0; i < kDrawnAtOnce / kLanes; ++i) flags[group * (kDrawnAtOnce / kLanes) + i] =
            kept[i];
    });
}

// With the counters 0, 1, 2 and so on.
FEDTD_PHASE void draw_flags(const Team& team, Key key, float rate, int64_t count, Flags* flags) {
    const auto counters = [](int64_t first) FEDTD_LAMBDA { return register_numbers() + static_cast<uint32_t>(first); };
    draw_flags(team, key, rate, count, counters, flags);
}

// For a sparse matrix's entries by row, and by column, where `positions` gives their places by row. The buffers have a
// float for each entry, in whole Lanes, and so room for the flags and their padding.
FEDTD_PHASE void flag_entries(const Team& team, Key key, float rate, int count, const int* positions,
                              const FeatureBuffers& to) {
    const auto counters = [=](int64_t first) FEDTD_LAMBDA {
        RegisterBits x;
        if (first + kRegisterFloats <= count) {
            std::memcpy(&x, positions + first, sizeof x);
        } else {
            int last[kRegisterFloats] = {};
            for (int lane = 0; first + lane < count; ++lane) last[lane] = positions[first + lane];
            std::memcpy(&x, last, sizeof x);
        }
        return x;
    };
    draw_flags(team, key, rate, count, reinterpret_cast<Flags*>(to.by_row));
    draw_flags(team, key, rate, count, counters, reinterpret_cast<Flags*>(to.by_column));
}

// body(p) for each p from begin to end whose flag is set. It reads up to eight bytes past the last flag.
template <class Body>
FEDTD_DEVICE void for_flagged(const Flags* flags, int begin, int end, Body body) {
    constexpr int kAtOnce = 56;  // what is left of a word that starts anywhere within a byte
    for (int64_t first = begin; first < end; first += kAtOnce) {
        uint64_t word;
        std::memcpy(&word, reinterpret_cast<const char*>(flags) + first / 8, sizeof word);
        word = word >> first % 8 & ((uint64_t{1} << std::min<int64_t>(kAtOnce, end - first)) - 1);
        for (; word; word &= word - 1) body(first + __builtin_ctzll(word));
    }
}

// A Dropout whose factors, once drawn, are read from `flags`.
template <class Dropout>
struct Remembered : Dropout {
    Flags* flags;

    FEDTD_DEVICE Remembered(Dropout dropout, void* memory) : Dropout(dropout), flags(static_cast<Flags*>(memory)) {}

    FEDTD_DEVICE void draw(const Team& team, int64_t count) const {
        draw_flags(team, this->key, this->rate, count, flags);
    }
    FEDTD_DEVICE Lanes apply(int64_t place, Lanes x) const {
        return x * where_flagged(flags[place / kLanes], this->scale, 0.0f);
    }
};

}  // namespace fedtd::FEDTD_TARGET
