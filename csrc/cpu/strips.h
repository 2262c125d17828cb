// Rows of any width, cut into strips that stay in registers, with no padding and no masks.
#pragma once

#include <algorithm>

#include "cpu/lanes.h"

namespace fedtd::FEDTD_TARGET {

constexpr int kWidestStrip = 4 * kRegisterFloats;
// Products with fewer terms are over before threads have started.
constexpr int64_t kWorthThreads = 1 << 18;

// A running sum of Width floats.
template <int Width>
struct Strip {
    static constexpr int kFloats = std::min(Width, kRegisterFloats), kParts = Width / kFloats;
    using Vector = typename ShortVector<kFloats>::Type;
    Vector part[kParts] = {};

    FEDTD_INLINE void add(float factor, const float* row) {
#pragma GCC unroll 4
        for (int p = 0; p < kParts; ++p) part[p] += factor * reinterpret_cast<const Vector*>(row)[p];
    }

    // For a row that several sums share. The empty statement stops GCC from reading it again for each.
    FEDTD_INLINE void hold(const float* row) {
#pragma GCC unroll 4
        for (int p = 0; p < kParts; ++p) {
            Vector held = reinterpret_cast<const Vector*>(row)[p];
#ifdef __AVX512F__
            if constexpr (kFloats == kRegisterFloats) asm("" : "+v"(held));
#endif
            part[p] = held;
        }
    }

    FEDTD_INLINE void add(float factor, const Strip& other) {
#pragma GCC unroll 4
        for (int p = 0; p < kParts; ++p) part[p] += factor * other.part[p];
    }

    // A ReLU that keeps NaN.
    FEDTD_INLINE void rectify() {
#pragma GCC unroll 4
        for (int p = 0; p < kParts; ++p) part[p] = part[p] < 0 ? Vector{} : part[p];
    }

    FEDTD_INLINE void store(float* row) const {
#pragma GCC unroll 4
        for (int p = 0; p < kParts; ++p) reinterpret_cast<Vector*>(row)[p] = part[p];
    }
};

// body(Strip<W>{}, first column) for strips that cover the columns from `first` on. The last strip may overlap the one
// before it, so a body must overwrite its output, and not add to it.
template <int Width = kWidestStrip, class Body>
FEDTD_INLINE void each_strip(int64_t width, Body body, int64_t first = 0) {
    while (width >= Width && 2 * (width - first) > Width) {
        body(Strip<Width>{}, std::min(first, width - Width));
        first += Width;
    }
    if constexpr (Width > 1) {
        if (first < width) each_strip<Width / 2>(width, body, first);
    }
}

}  // namespace fedtd::FEDTD_TARGET
