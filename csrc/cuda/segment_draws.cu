// One thread for each draw.
#include "common/segment_draws.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;

__global__ void draw_each(SegmentDrawsArgs args) {
    for (int64_t i = grid_thread(); i < args.out.size; i += grid_threads()) {
        const int64_t k = args.segments.owner(i / args.width);
        const float draw = uniform(args.key_of(k), static_cast<uint32_t>(i - args.segments.ptr[k] * args.width));
        const float factor = args.dropout == 0 ? draw : draw >= args.dropout ? args.kept_factor() : 0.0f;
        args.out[i] = args.values.empty() ? factor : args.values[i] * factor;
    }
}

}  // namespace

void segment_draws(const Context& context, const SegmentDrawsArgs& args) {
    launch(context, "segment_draws", draw_each, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
