// One pass over a client's weights and moments. A gradient that comes from a sparse product is made a few rows at a
// time, and never reaches memory. The next product follows while the weights are still in cache.
#include "common/segment_descent.h"

#include <vector>

#include "cpu/sparse_rows.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int64_t kFloatsAtOnce = 256;

// `gradient` starts at `begin`.
template <bool Adam, bool Fresh>
void descend(const SegmentDescentArgs& args, const Descent rule, const float* gradient, int64_t begin, int64_t count) {
    float *weights = args.weights.data + begin, *means = args.means.data + begin,
          *variances = args.variances.data + begin;
    const float* anchors = args.pulls.empty() ? weights : args.anchors.data + begin;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i)
        rule.apply(Adam, Fresh, gradient[i], anchors[i], weights[i], means[i], variances[i]);
}

void descend_client(const SegmentDescentArgs& args, int64_t k, std::vector<float>& gradient) {
    const bool fresh = args.steps[k] == 1;
    const auto run = args.adam ? (fresh ? descend<true, true> : descend<true, false>)
                               : (fresh ? descend<false, true> : descend<false, false>);
    const Descent rule(args, k);
    const int64_t width = args.width, first = args.segments.ptr[k], last = args.segments.ptr[k + 1];
    if (!args.projects())
        return run(args, rule, args.gradient.data + first * width, first * width, (last - first) * width);

    const int64_t rows_at_once = ceil_div(kFloatsAtOnce, width);
    gradient.resize(rows_at_once * width);
    for (int64_t row = first; row < last; row += rows_at_once) {
        const int64_t end = std::min(row + rows_at_once, last), begin = row * width, count = (end - row) * width;
        // The sparse product leaves the memory system idle.
        for (int64_t i = begin; i < begin + count; i += kLanes) {
            for (const float* stream : {args.weights.data, args.means.data, args.variances.data})
                prefetch(stream + std::min(i + kFloatsAtOnce, args.weights.size));
        }
        multiply_sparse_rows(args.by_row_held, row, end, args.product_gradient.data, width, nullptr, false,
                             gradient.data());
        if (!args.gradient.empty())
            for (int64_t i = 0; i < count; ++i) gradient[i] += args.gradient[begin + i];
        run(args, rule, gradient.data(), begin, count);
    }
}

}  // namespace

void segment_descent(const Context& context, const SegmentDescentArgs& args) {
#pragma omp parallel num_threads(context.threads) if (args.weights.size > kWorthThreads / 4)
    {
        [[maybe_unused]] const FlushSubnormals flush;
        std::vector<float> gradient;
#pragma omp for schedule(guided)
        for (int64_t k = 0; k < args.segments.count(); ++k) {
            if (args.steps[k] > 0) descend_client(args, k, gradient);
            if (!args.projects()) continue;
            const int64_t first = args.nodes.ptr[k], last = args.nodes.ptr[k + 1];
            multiply_sparse_rows(args.by_node, first, last, args.weights.data, args.width, nullptr, false,
                                 args.next_product.data + first * args.width);
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET
