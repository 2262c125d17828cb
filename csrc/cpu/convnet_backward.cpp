// The CNN's backward pass on threads. The mathematics is in common/convnet.
#include "cpu/stages.h"

#include "common/convnet/backward.h"

namespace fedtd::FEDTD_TARGET {

void convnet_backward(const Context& context, const ConvNetBackwardArgs& args) { cnn::backward(context, args); }

}  // namespace fedtd::FEDTD_TARGET
