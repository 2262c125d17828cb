// One thread for each weight.
#include "common/segment_descent.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;

__global__ void descend(SegmentDescentArgs args) {
    for (int64_t i = grid_thread(); i < args.weights.size; i += grid_threads()) {
        const int64_t k = args.segments.owner(i / args.width);
        if (args.steps[k] == 0) continue;
        const float anchor = args.pulls.empty() ? args.weights[i] : args.anchors[i];
        Descent(args, k).apply(args.adam, args.steps[k] == 1, args.gradient[i], anchor, args.weights[i], args.means[i],
                               args.variances[i]);
    }
}

}  // namespace

void segment_descent(const Context& context, const SegmentDescentArgs& args) {
    launch(context, "segment_descent", descend, {blocks_for(args.weights.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
