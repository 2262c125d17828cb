// The softmax or log-softmax of each row, and its gradient. Torch's takes many times longer on rows of a few classes.
// That is so only on the CPU, so there is no CUDA version.
#pragma once

#include "common/kernel.h"

namespace fedtd {

// With an `upstream` gradient, `values` are the results of the forward pass, and `out` is the gradient in its input.
struct RowSoftmaxArgs {
    Span<const float> values, upstream;
    int64_t width;
    bool logarithm;
    Span<float> out;
};

FEDTD_DECLARE_KERNEL(row_softmax, RowSoftmaxArgs);

}  // namespace fedtd
