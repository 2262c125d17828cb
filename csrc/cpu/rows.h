// Loops over rows whose columns never meet, such as sparse products. A thread takes whole rows, a Lanes at a time.
#pragma once

#include "cpu/team.h"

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
        using Sum = decltype(term(0).weight * Strip{});
        int column = 0;
        for (; column + 2 * kLanes <= width; column += 2 * kLanes) {
            Sum left{}, right{};
            for (int p = begin; p < end; ++p) {
                const auto next = term(p);
                left = left + next.weight * load(next.row + column);
                right = right + next.weight * load(next.row + column + kLanes);
            }
            emit(column, left);
            emit(column + kLanes, right);
        }
        if (column == width) return;
        Sum last{};
        for (int p = begin; p < end; ++p) {
            const auto next = term(p);
            last = last + next.weight * load(next.row + column);
        }
        emit(column, last);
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

// body(place) for each whole Strip of so many floats.
template <class Body>
FEDTD_DEVICE void for_strips(const Team& team, int64_t floats, Body body) {
    team.each(floats / kStrip, [=](int64_t strip) FEDTD_LAMBDA { body(strip * kStrip); });
}

}  // namespace fedtd::FEDTD_TARGET
