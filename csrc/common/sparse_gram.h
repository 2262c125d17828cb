// Adds the inner products of the clients' own rows to out[i − first, j], for first ≤ i < last and every j.
#pragma once

#include "common/update_matrix.h"

namespace fedtd {

struct SparseGramArgs {
    UpdateMatrix updates;
    Span<const float> scale;  // [clients]: multiplies each client's rows first
    int64_t first;
    int64_t last;
    Span<double> out;  // [last − first, clients]; if it has all rows, it must be symmetric on entry
};

FEDTD_DECLARE_KERNEL(sparse_gram, SparseGramArgs);

}  // namespace fedtd
