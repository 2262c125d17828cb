// One pass over the weights, their gradient and their moments.
#include "common/segment_descent.h"

#include "cpu/lanes.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int64_t kWorthThreads = 1 << 16;

template <bool Adam, bool Fresh>
void descend(const SegmentDescentArgs& args, const Descent rule, int64_t begin, int64_t end) {
    const float *gradient = args.gradient.data, *anchors = args.pulls.empty() ? args.weights.data : args.anchors.data;
    float *weights = args.weights.data, *means = args.means.data, *variances = args.variances.data;
#pragma omp simd
    for (int64_t i = begin; i < end; ++i)
        rule.apply(Adam, Fresh, gradient[i], anchors[i], weights[i], means[i], variances[i]);
}

}  // namespace

void segment_descent(const Context& context, const SegmentDescentArgs& args) {
#pragma omp parallel num_threads(context.threads) if (args.weights.size > kWorthThreads)
    {
        [[maybe_unused]] const FlushSubnormals flush;
#pragma omp for schedule(guided)
        for (int64_t k = 0; k < args.segments.count(); ++k) {
            if (args.steps[k] == 0) continue;
            const bool fresh = args.steps[k] == 1;
            const auto run = args.adam ? (fresh ? descend<true, true> : descend<true, false>)
                                       : (fresh ? descend<false, true> : descend<false, false>);
            run(args, Descent(args, k), args.segments.ptr[k] * args.width, args.segments.ptr[k + 1] * args.width);
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET
