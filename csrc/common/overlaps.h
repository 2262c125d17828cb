// out[i] = Σ_{j ≠ i} shares[j] · (J + (1 + r) / 2), for sets of equal size that have a value at each of their
// positions. J is the Jaccard index of sets i and j, and r is Pearson's correlation of their values at the positions in
// both, or 0 where that is undefined. It costs sets² × size, in float64.
#pragma once

#include "common/kernel.h"

namespace fedtd {

struct OverlapsArgs {
    int64_t size;
    int64_t universe;
    double rounding;                // values whose scatter is under this share of their squares count as equal
    Span<const int32_t> positions;  // [sets, size], distinct within a set and below `universe`
    Span<const float> values;       // [sets, size], none negative
    Span<const double> shares;      // [sets]
    Span<double> out;               // [sets]
};

// CPU only: on a GPU, torch's embedding bags do the same.
FEDTD_DECLARE_KERNEL(overlaps, OverlapsArgs);

}  // namespace fedtd
