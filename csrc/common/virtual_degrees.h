// Degrees in FedTD's virtual graph: clients m ≠ n are linked when cos(z_m, z_n) × (1 − |h_m − h_n|) ≥ τ.
// Similarities are thresholded tile by tile and never stored.
#pragma once

#include "common/gram.h"

namespace fedtd {

struct VirtualDegreesArgs {
    ScaledRows z;  // scaled to unit length
    int64_t depth;
    Span<const float> homophily;  // [clients]; NaN is unknown, and makes the factor 1
    float tau;
    Span<int32_t> out;  // [clients], zero on entry
};

// For floats or vectors of them. A NaN difference fails both comparisons.
template <class Real>
FEDTD_INLINE auto linked(Real cosine, Real homophily_difference, float tau) {
    const Real negative_part = homophily_difference < 0 ? -homophily_difference : Real{};
    const Real gap = homophily_difference > negative_part ? homophily_difference : negative_part;
    return cosine * (1 - gap) >= tau;
}

FEDTD_DECLARE_KERNEL(virtual_degrees, VirtualDegreesArgs);

}  // namespace fedtd
