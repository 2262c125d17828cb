// The CNN's forward pass on threads. The mathematics is in common/convnet.
#include "cpu/stages.h"

#include "common/convnet/forward.h"

namespace fedtd::FEDTD_TARGET {

void convnet_forward(const Context& context, const ConvNetForwardArgs& args) { cnn::forward(context, args); }

}  // namespace fedtd::FEDTD_TARGET
