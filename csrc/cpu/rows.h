// Loops over rows whose columns never meet, such as sparse products. A thread takes whole rows, a Lanes at a time.
#pragma once

#include "cpu/flags.h"

namespace fedtd::FEDTD_TARGET {

// As many columns as a worker takes at once.
using Strip = Lanes;
constexpr int kStrip = kLanes;

FEDTD_DEVICE Strip load_strip(const float* from) { return load(from); }
FEDTD_DEVICE void store_strip(float* to, Strip x) { store(to, x); }

// Writes to an array that the kernel does not read. One that outgrows the caches goes past them, which saves reading
// each line from memory first.
class Results {
public:
    FEDTD_DEVICE explicit Results(Span<float> array)
        : streams_(array.size > kCachedFloats && reinterpret_cast<uintptr_t>(array.data) % sizeof(Strip) == 0) {}

    FEDTD_DEVICE void store(float* to, Strip x) const { streams_ ? stream(to, x) : store_strip(to, x); }
    FEDTD_DEVICE void finish() const {
        if (streams_) finish_streaming();
    }

private:
    static constexpr int64_t kCachedFloats = 1 << 22;
    bool streams_;
};

// A worker's part of a row.
struct Columns {
    int width;

    // body(column) for each Strip.
    template <class Body>
    FEDTD_DEVICE void each(Body body) const {
        for (int column = 0; column < width; column += kLanes) body(column);
    }

    // emit(column, the sum of term(p).weight * term(p).row over p from begin to end) for each Strip.
    template <class Summands, class Emit>
    FEDTD_DEVICE void sum_rows(int begin, int end, Summands term, Emit emit) const {
        const auto walk = [=](auto body) FEDTD_LAMBDA {
            for (int p = begin; p < end; ++p) body(p);
        };
        sum_along(walk, term, emit);
    }

    // The same, for the features that dropout has kept.
    template <class Summands, class Emit>
    FEDTD_DEVICE void sum_kept_rows(int begin, int end, KeptEntries kept, Summands term, Emit emit) const {
        if (!kept.flags) return sum_many_rows(begin, end, term, emit);
        const Flags* flags = static_cast<const Flags*>(kept.flags);
        sum_along([=](auto body) FEDTD_LAMBDA { for_flagged(flags, begin, end, body); }, term,
                  [=](int column, auto sum) FEDTD_LAMBDA { emit(column, kept.scale * sum); });
    }

    // Each addition waits for the one before, so a narrow row takes two terms at a time.
    template <class Summands, class Emit>
    FEDTD_DEVICE void sum_many_rows(int begin, int end, Summands term, Emit emit) const {
        if (width != 2 * kLanes || kRegisters > 1) return sum_rows(begin, end, term, emit);
        decltype(term(0).weight * Strip{}) even[2]{}, odd[2]{};
        int p = begin;
        for (; p + 1 < end; p += 2) add_term(even, term(p), 0), add_term(odd, term(p + 1), 0);
        if (p < end) add_term(even, term(p), 0);
        emit(0, even[0] + odd[0]);
        emit(kLanes, even[1] + odd[1]);
    }

    template <class Walk, class Summands, class Emit>
    FEDTD_DEVICE void sum_along(Walk walk, Summands term, Emit emit) const {
        int column = 0;
        for (; kRegisters <= 2 && column + 4 * kLanes <= width; column += 4 * kLanes)
            sum_strips<4>(column, walk, term, emit);
        for (; column + 2 * kLanes <= width; column += 2 * kLanes) sum_strips<2>(column, walk, term, emit);
        if (column < width) sum_strips<1>(column, walk, term, emit);
    }

    template <int Count, class Walk, class Summands, class Emit>
    FEDTD_DEVICE static void sum_strips(int column, Walk walk, Summands term, Emit emit) {
        decltype(term(0).weight * Strip{}) sums[Count]{};
        walk([&](auto p) FEDTD_LAMBDA { add_term(sums, term(p), column); });
        FEDTD_UNROLL for (int i = 0; i < Count; ++i) emit(column + i * kLanes, sums[i]);
    }

    template <class Sum, int Count, class Term>
    FEDTD_DEVICE static void add_term(Sum (&sums)[Count], Term next, int column) {
        FEDTD_UNROLL for (int i = 0; i < Count; ++i) sums[i] =
            sums[i] + next.weight * load(next.row + column + i * kLanes);
    }
};

// body(row, columns), compiled apart for the two usual widths: on short rows, the loop over columns costs as much as
// the arithmetic.
template <class Body>
FEDTD_DEVICE void for_rows(const Team& team, int count, int width, Body body) {
    if (width == kLanes) return team.rows(count, [=](int row) FEDTD_LAMBDA { body(row, Columns{kLanes}); });
    if (width == 2 * kLanes) return team.rows(count, [=](int row) FEDTD_LAMBDA { body(row, Columns{2 * kLanes}); });
    team.rows(count, [=](int row) FEDTD_LAMBDA { body(row, Columns{width}); });
}

// The same, for a body that only calls columns.sum_rows(), on length(row) terms. No row has more than `longest`.
template <class Length, class Body>
FEDTD_DEVICE void for_sums(const Team& team, int count, int width, int /* longest */, Length, Body body) {
    for_rows(team, count, width, body);
}

// A dense product, by multiply(band of rows, first column, last column, begin, end, emit): see multiply_rows().
template <class Multiply, class Emit>
FEDTD_DEVICE void for_bands(const Team& team, int rows, int width, int begin, int end, Multiply multiply, Emit emit) {
    team.rows(ceil_div(rows, kTileRows), [=](int band) FEDTD_LAMBDA { multiply(band, 0, width, begin, end, emit); });
}

// body(place) for each whole Strip of so many floats.
template <class Body>
FEDTD_DEVICE void for_strips(const Team& team, int64_t floats, Body body) {
    team.each(floats / kStrip, [=](int64_t strip) FEDTD_LAMBDA { body(strip * kStrip); });
}

}  // namespace fedtd::FEDTD_TARGET
