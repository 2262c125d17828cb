// Loops over rows whose columns never meet: the GPU's side of cpu/rows.h. They wait on memory, so each thread takes 16
// bytes at once, which keeps four times as much in flight as a Lanes would.
#pragma once

#include "common/network/workspace.h"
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

// A thread draws its own factor again sooner than it could read it.
template <class Dropout>
struct Remembered : Dropout {
    FEDTD_DEVICE Remembered(Dropout dropout, void*) : Dropout(dropout) {}

    FEDTD_DEVICE void draw(const Team&, int64_t) const {}
    FEDTD_DEVICE Lanes apply(int64_t place, Lanes x) const { return x * this->factor(static_cast<uint32_t>(place)); }
};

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

    template <class Summands, class Emit>
    FEDTD_DEVICE void sum_kept_rows(int begin, int end, KeptEntries, Summands term, Emit emit) const {
        sum_rows(begin, end, term, emit);
    }
};

template <class Body>
FEDTD_DEVICE void for_rows(const Team& team, int count, int width, Body body) {
    team.cells(count, width / kStrip, [=](int row, int strip) { body(row, Columns{width, strip * kStrip}); });
}

// A longer sum is cut into a fixed number of parts, which one block's threads add at once. The parts are then added in
// order, so the bits depend on the sum's length and on nothing else.
constexpr int kLongestWalk = 128;

// Where the parts meet: two Strips for each thread.
FEDTD_DEVICE float* parts_of_sums() {
    __shared__ __align__(16) float parts[2 * kStrip * kTeamThreads];
    return parts;
}

// Stands in for Columns when a whole block takes one row. Part k has every kParts-th term from the k-th on.
struct SharedColumns {
    static constexpr int kStrips = 8, kParts = kTeamThreads / kStrips;
    int width;

    template <class Summands, class Emit>
    FEDTD_DEVICE void sum_rows(int begin, int end, Summands term, Emit emit) const {
        using Sum = decltype(term(0).weight * Strip{});
        Sum* parts = reinterpret_cast<Sum*>(parts_of_sums());
        FEDTD_NO_UNROLL for (int first = 0; first < width; first += kStrips * kStrip) {
            const int column = first + threadIdx.x % kStrips * kStrip;
            const unsigned last = column < width ? end : 0;
            Sum sum{};
            FEDTD_UNROLL_LOADS for (unsigned p = begin + threadIdx.x / kStrips; p < last; p += kParts) {
                const auto next = term(static_cast<int>(p));
                sum = sum + next.weight * load_strip(next.row + column);
            }
            parts[threadIdx.x] = sum;
            __syncthreads();
            if (threadIdx.x < kStrips && column < width) {
                FEDTD_UNROLL_LOADS for (int part = 1; part < kParts; ++part) sum =
                    sum + parts[part * kStrips + threadIdx.x];
                emit(column, sum);
            }
            __syncthreads();
        }
    }

    template <class Summands, class Emit>
    FEDTD_DEVICE void sum_kept_rows(int begin, int end, KeptEntries, Summands term, Emit emit) const {
        sum_rows(begin, end, term, emit);
    }
};

template <class Length, class Body>
FEDTD_DEVICE void for_sums(const Team& team, int count, int width, int longest, Length length, Body body) {
    const auto is_long = [=](int row) { return length(row) > kLongestWalk; };
    if (longest > kLongestWalk) team.by_block_if(count, is_long, [=](int row) { body(row, SharedColumns{width}); });
    for_rows(team, count, width, [=](int row, Columns columns) {
        if (!is_long(row)) body(row, columns);
    });
}

// With few rows and a long depth, as under a trigger's dense rows, each half warp of a block takes a part of the depth.
template <class Multiply, class Emit>
FEDTD_DEVICE void for_bands(const Team& team, int rows, int width, int begin, int end, Multiply multiply, Emit emit) {
    constexpr int kParts = kTeamThreads / kLanes, kColumns = kTileLanes * kLanes, kTileFloats = kTileRows * kColumns;
    static_assert(kParts * kTileFloats <= 2 * kStrip * kTeamThreads && kTileRows * kTileLanes <= kParts);
    const int bands = ceil_div(rows, kTileRows), depth = end - begin;
    if (depth <= kLongestWalk || depth <= rows)
        return team.rows(bands, [=](int band) { multiply(band, 0, width, begin, end, emit); });

    const int part = threadIdx.x / kLanes, length = ceil_div(depth, kParts);
    const int from = begin + min(depth, part * length), to = begin + min(depth, (part + 1) * length);
    float* parts = parts_of_sums();
    team.by_block(bands, [=](int band) {
        FEDTD_NO_UNROLL for (int first = 0; first < width; first += kColumns) {
            multiply(band, first, min(width, first + kColumns), from, to, [=](int row, int column, Lanes sum) {
                store(parts + part * kTileFloats + row % kTileRows * kColumns + column - first, sum);
            });
            __syncthreads();
            const int row = band * kTileRows + part / kTileLanes, column = first + part % kTileLanes * kLanes;
            if (part < kTileRows * kTileLanes && row < rows && column < width) {
                Lanes sum = 0.0f;
                FEDTD_UNROLL_LOADS for (int k = 0; k < kParts; ++k) sum =
                    sum + load(parts + k * kTileFloats + part * kLanes);
                emit(row, column, sum);
            }
            __syncthreads();
        }
    });
    team.sync();
}

template <class Body>
FEDTD_DEVICE void for_strips(const Team& team, int64_t floats, Body body) {
    team.each(floats / kStrip, [=](int64_t strip) { body(strip * kStrip); });
}

}  // namespace fedtd::FEDTD_TARGET
