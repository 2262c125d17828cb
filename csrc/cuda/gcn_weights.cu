// One thread for each row, and one launch for each phase. The mathematics is in the header.
#include "common/gcn_weights.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;

__global__ void run_phase(GcnWeightsArgs args, int phase) {
    for (int64_t row = grid_thread(); row < args.scales.size; row += grid_threads()) args.run(phase, row);
}

}  // namespace

void gcn_weights(const Context& context, const GcnWeightsArgs& args) {
    for (int phase = 0; phase < args.phases(); ++phase)
        launch(context, "gcn_weights", run_phase, {blocks_for(args.scales.size, kThreads), kThreads}, args, phase);
}

}  // namespace fedtd::FEDTD_TARGET
