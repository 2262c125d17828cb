// The compiler vectorises the hash.
#include "common/segment_draws.h"

#include "cpu/strips.h"

namespace fedtd::FEDTD_TARGET {

void segment_draws(const Context& context, const SegmentDrawsArgs& args) {
    const float dropout = args.dropout, kept = args.kept_factor();
#pragma omp parallel for schedule(guided) num_threads(context.threads) if (args.out.size > kWorthThreads)
    for (int64_t k = 0; k < args.segments.count(); ++k) {
        const Key key = args.key_of(k);
        const int64_t first = args.segments.ptr[k] * args.width, count = args.segments.ptr[k + 1] * args.width - first;
        float* out = args.out.data + first;
        if (!args.values.empty()) {
            const float* values = args.values.data + first;
#pragma omp simd
            for (int64_t i = 0; i < count; ++i)
                out[i] = values[i] * (uniform(key, static_cast<uint32_t>(i)) >= dropout ? kept : 0.0f);
            continue;
        }
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) {
            const float draw = uniform(key, static_cast<uint32_t>(i));
            out[i] = dropout == 0 ? draw : draw >= dropout ? kept : 0.0f;
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET
