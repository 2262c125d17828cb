// The compiler vectorises the choice.
#include "common/relu_gradient.h"

namespace fedtd::FEDTD_TARGET {

void relu_gradient(const Context& context, const ReluGradientArgs& args) {
    constexpr int64_t kWorthThreads = 1 << 18;
    const float *results = args.results.data, *upstream = args.upstream.data;
    float* out = args.out.data;
#pragma omp parallel for simd firstprivate(results, upstream, out) \
    num_threads(context.threads) if (parallel : args.out.size > kWorthThreads)
    for (int64_t i = 0; i < args.out.size; ++i) {
        const float gradient = upstream[i];
        out[i] = results[i] <= 0 ? 0.0f : gradient;
    }
}

}  // namespace fedtd::FEDTD_TARGET
