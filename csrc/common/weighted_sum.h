// out[m] = Σ_k weights[m, k] · row k, in float64. A row of weight 0 is not read.
#pragma once

#include "common/update_matrix.h"

namespace fedtd {

struct WeightedSumArgs {
    UpdateMatrix updates;
    int64_t sums;
    Span<const double> weights;  // [sums, clients]
    Span<double> out;            // [sums, columns]; on CUDA, one such for each slice of the clients, to be added
};

FEDTD_DECLARE_KERNEL(weighted_sum, WeightedSumArgs);

}  // namespace fedtd
