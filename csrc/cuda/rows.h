// Loops over rows whose columns never meet: the GPU's side of cpu/rows.h. They wait on memory, so each thread takes 16
// bytes at once, which keeps four times as much in flight as a Lanes would.
#pragma once

#include "cuda/team.h"

namespace fedtd::FEDTD_TARGET {

constexpr int kStrip = 4;

struct alignas(16) Strip {
    float part[kStrip];

    Strip() = default;
    FEDTD_DEVICE Strip(float value) : part{value, value, value, value} {}
};

FEDTD_DEVICE Strip load_strip(const float* from) {
    const float4 stored = *reinterpret_cast<const float4*>(from);
    Strip x;
    x.part[0] = stored.x, x.part[1] = stored.y, x.part[2] = stored.z, x.part[3] = stored.w;
    return x;
}

FEDTD_DEVICE void store_strip(float* to, Strip x) {
    *reinterpret_cast<float4*>(to) = make_float4(x.part[0], x.part[1], x.part[2], x.part[3]);
}

struct Results {
    FEDTD_DEVICE explicit Results(Span<float>) {}
    FEDTD_DEVICE void store(float* to, Strip x) const { store_strip(to, x); }
    FEDTD_DEVICE void finish() const {}
};

#define FEDTD_STRIP_OPERATOR(op)                                                          \
    FEDTD_DEVICE Strip operator op(Strip a, Strip b) {                                    \
        FEDTD_UNROLL for (int i = 0; i < kStrip; ++i) a.part[i] = a.part[i] op b.part[i]; \
        return a;                                                                         \
    }
FEDTD_STRIP_OPERATOR(+)
FEDTD_STRIP_OPERATOR(-)
FEDTD_STRIP_OPERATOR(*)
FEDTD_STRIP_OPERATOR(/)
#undef FEDTD_STRIP_OPERATOR

FEDTD_DEVICE Strip square_root(Strip x) {
    FEDTD_UNROLL for (int i = 0; i < kStrip; ++i) x.part[i] = sqrtf(x.part[i]);
    return x;
}

struct Columns {
    int width, column;

    template <class Body>
    FEDTD_DEVICE void each(Body body) const {
        body(column);
    }

    template <class Summands, class Emit>
    FEDTD_DEVICE void sum_rows(int begin, int end, Summands term, Emit emit) const {
        decltype(term(0).weight * Strip{}) sum{};
        FEDTD_UNROLL_LOADS for (int p = begin; p < end; ++p) {
            const auto next = term(p);
            sum = sum + next.weight * load_strip(next.row + column);
        }
        emit(column, sum);
    }
};

template <class Body>
FEDTD_DEVICE void for_rows(const Team& team, int count, int width, Body body) {
    team.cells(count, width / kStrip, [=](int row, int strip) { body(row, Columns{width, strip * kStrip}); });
}

template <class Body>
FEDTD_DEVICE void for_strips(const Team& team, int64_t floats, Body body) {
    team.each(floats / kStrip, [=](int64_t strip) { body(strip * kStrip); });
}

}  // namespace fedtd::FEDTD_TARGET
