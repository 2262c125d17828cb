// The gradient before a ReLU, from its results and the gradient after it.
#pragma once

#include "common/kernel.h"

namespace fedtd {

struct ReluGradientArgs {
    Span<const float> results, upstream;
    Span<float> out;
};

FEDTD_DECLARE_KERNEL(relu_gradient, ReluGradientArgs);

}  // namespace fedtd
