#pragma once

#include "common/kernel.h"

namespace fedtd {

// std::lower_bound for both devices: the first place in [begin, end) whose value is at least `wanted`.
template <class T>
FEDTD_INLINE int64_t first_at_least(Span<const T> ascending, int64_t begin, int64_t end, int64_t wanted) {
    while (begin < end) {
        const int64_t middle = (begin + end) / 2;
        if (ascending[middle] < wanted) {
            begin = middle + 1;
        } else {
            end = middle;
        }
    }
    return begin;
}

// The i for which offsets[i] <= item < offsets[i + 1].
template <class T>
FEDTD_INLINE int64_t segment_of(Span<const T> offsets, int64_t item) {
    return first_at_least(offsets, 0, offsets.size, item + 1) - 1;
}

}  // namespace fedtd
