// The population standard deviation of the degrees of each node's neighbours, and 0 for an isolated node.
#pragma once

#include <math.h>

#include "common/graph_batch.h"

namespace fedtd {

struct NeighborDegreeStdArgs {
    GraphBatch batch;
    Span<float> out;  // [nodes]
};

// The sums are exact integers, so the difference is exact below 2⁵³. Beyond, the result is off by at most 2⁻²⁶ of
// the mean degree.
FEDTD_INLINE float deviation_of(int32_t count, int64_t sum, int64_t squares) {
    const double total = static_cast<double>(sum);
    const float spread = static_cast<float>(count * static_cast<double>(squares) - total * total);
    return sqrtf(spread > 0 ? spread : 0) / static_cast<float>(count > 0 ? count : 1);
}

FEDTD_DECLARE_KERNEL(neighbor_degree_std, NeighborDegreeStdArgs);

}  // namespace fedtd
