// Threads share the rows. The mathematics is in the header.
#include "common/gcn_weights.h"

namespace fedtd::FEDTD_TARGET {

void gcn_weights(const Context& context, const GcnWeightsArgs& shared) {
    constexpr int64_t kWorthThreads = 1 << 16;
#pragma omp parallel num_threads(context.threads) if (shared.entries.size > kWorthThreads)
    for (int phase = 0; phase < shared.phases(); ++phase) {
        const GcnWeightsArgs args = shared;
#pragma omp for
        for (int64_t row = 0; row < args.scales.size; ++row) args.run(phase, row);
    }
}

}  // namespace fedtd::FEDTD_TARGET
