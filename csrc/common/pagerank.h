// PageRank with damping α, summing to 1 on each graph. An isolated node spreads its rank evenly over its graph.
//
// On an undirected graph the rank of v is scale × d(v) × y(v), where (D − αA) y = 1, and an isolated node's is the
// scale itself. That matrix is symmetric and positive definite, which allows better methods than power iteration.
// If no residual exceeds ε, no node's relative error does.
#pragma once

#include "common/graph_batch.h"

namespace fedtd {

struct PagerankArgs {
    GraphBatch batch;
    double damping;
    Span<double> workspace;  // CUDA only: [2 × nodes]
    Span<float> out;         // [nodes]
};

constexpr double kPagerankTolerance = 1e-6;

// What is known of one graph before any iteration.
struct PagerankStart {
    double scale;
    double guess;  // the constant y that gives the right total

    FEDTD_INLINE PagerankStart(double damping, int32_t nodes, int32_t isolated, int32_t degree_sum)
        : scale((1 - damping) / (nodes - damping * isolated)),
          guess(degree_sum ? (nodes - isolated) / ((1 - damping) * degree_sum) : 0) {}
};

FEDTD_INLINE float pagerank_of(double scale, int32_t degree, double y) {
    return static_cast<float>(scale * (degree ? degree * y : 1));
}

FEDTD_DECLARE_KERNEL(pagerank, PagerankArgs);

}  // namespace fedtd
