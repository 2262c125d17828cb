// Random numbers for many clients at once. A client's depend on its number, and not on who else draws.
#pragma once

#include "common/random.h"
#include "common/segment_products.h"

namespace fedtd {

// Each row has `width` draws, uniform in [0, 1). With a `dropout` above 0, they become dropout's factors instead,
// which multiply the `values` unless those are empty.
struct SegmentDrawsArgs {
    Segments segments;
    Span<const int64_t> numbers;
    Key key;
    int64_t width;
    float dropout;
    Span<const float> values;
    Span<float> out;

    FEDTD_INLINE Key key_of(int64_t segment) const { return derive(key, numbers[segment]); }
    FEDTD_INLINE float kept_factor() const { return dropout < 1 ? 1 / (1 - dropout) : 0.0f; }
};

FEDTD_DECLARE_KERNEL(segment_draws, SegmentDrawsArgs);

}  // namespace fedtd
