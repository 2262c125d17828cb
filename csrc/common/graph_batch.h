// The view of ops.Graphs: neighbours ascend, every edge is stored from both ends, and none is a loop or joins graphs.
#pragma once

#include "common/kernel.h"

namespace fedtd {

struct GraphBatch {
    Span<const int32_t> offsets;    // [nodes + 1]
    Span<const int32_t> neighbors;  // [2 × edges]
    Span<const int32_t> ptr;        // [graphs + 1]

    FEDTD_INLINE int32_t nodes() const { return static_cast<int32_t>(offsets.size - 1); }
    FEDTD_INLINE int64_t graphs() const { return ptr.size - 1; }
    FEDTD_INLINE int32_t degree(int64_t node) const { return offsets[node + 1] - offsets[node]; }
};

}  // namespace fedtd
