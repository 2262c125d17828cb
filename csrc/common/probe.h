// The smallest kernel: out[i] = x[i] + 1. If it runs on a device, then the build, the driver and the stream suit it.
#pragma once

#include "common/kernel.h"

namespace fedtd {

struct ProbeArgs {
    Span<const float> x;
    Span<float> out;
};

FEDTD_DECLARE_KERNEL(probe, ProbeArgs);

}  // namespace fedtd
