// Local clustering: 2 × (triangles at v) / (d(d − 1)), and 0 where the degree d is below 2.
#pragma once

#include "common/graph_batch.h"

namespace fedtd {

struct ClusteringArgs {
    GraphBatch batch;
    Span<int32_t> triangles;  // [nodes], zero on entry. Each is a distinct edge among the neighbours, so they fit
    Span<float> out;          // [nodes]
};

FEDTD_INLINE float clustering_of(int32_t triangles, int32_t degree) {
    const float pairs = 0.5f * static_cast<float>(degree) * static_cast<float>(degree - 1);
    return static_cast<float>(triangles) / (pairs < 1 ? 1 : pairs);
}

FEDTD_DECLARE_KERNEL(clustering, ClusteringArgs);

}  // namespace fedtd
