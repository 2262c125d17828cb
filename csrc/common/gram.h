// out[i, j] = Σ_k (a_scale[i] · a[i, k]) (b_scale[j] · b[j, k]). With the inverse norms as scales, these are cosines.
//
// Products are summed in float32 for a short run of k, and the runs are added in the precision of the output. The
// order depends on the shapes alone, which no BLAS promises.
#pragma once

#include "common/kernel.h"

namespace fedtd {

struct ScaledRows {
    Span<const float> values;  // [count, depth]
    Span<const float> scale;   // [count]

    FEDTD_INLINE int64_t count() const { return scale.size; }
};

struct GramArgs {
    ScaledRows a;
    ScaledRows b;
    int64_t depth;
    bool symmetric;     // b is a, so half of the products are enough
    Span<float> out32;  // [a.count, b.count]; one of the two outputs is empty
    Span<double> out64;
};

constexpr int kFloatRun = 256;

// CPU only: a GPU has cuBLAS.
FEDTD_DECLARE_KERNEL(gram, GramArgs);

}  // namespace fedtd
