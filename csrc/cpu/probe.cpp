#include "common/probe.h"

namespace fedtd::FEDTD_TARGET {

void probe(const Context& context, const ProbeArgs& args) {
#pragma omp parallel for num_threads(context.threads)
    for (int64_t i = 0; i < args.x.size; ++i) args.out[i] = args.x[i] + 1;
}

}  // namespace fedtd::FEDTD_TARGET
