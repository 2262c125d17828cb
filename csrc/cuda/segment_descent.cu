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
        float gradient = args.gradient.empty() ? 0.0f : args.gradient[i];
        if (args.projects())
            gradient += args.by_row_held.times(args.product_gradient.data, args.width, i / args.width, i % args.width);
        Descent(args, k).apply(args.adam, args.steps[k] == 1, gradient, anchor, args.weights[i], args.means[i],
                               args.variances[i]);
    }
}

}  // namespace

void segment_descent(const Context& context, const SegmentDescentArgs& args) {
    launch(context, "segment_descent", descend, {blocks_for(args.weights.size, kThreads), kThreads}, args);
    if (!args.projects()) return;
    const Span<const float> weights{args.weights.data, args.weights.size};
    sparse_product(context, {args.by_node, weights, args.width, args.next_product});
}

}  // namespace fedtd::FEDTD_TARGET
