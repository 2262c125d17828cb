// One thread for each value. Neighbouring threads mostly search for the same row, so their reads are shared.
#include "common/dense_columns.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 256;

__global__ void write_values(DenseColumnsArgs args) {
    const UpdateMatrix updates = args.updates;
    for (int64_t place = grid_thread(); place < args.out.size; place += grid_threads()) {
        const int64_t k = place / args.count, pick = place % args.count;
        const int64_t column = args.picks.empty() ? args.start + pick : args.picks[pick];
        const int64_t feature = column / updates.width;
        args.out[place] = feature < updates.features ? head_value(updates, k, updates.seek(k, feature), feature, column)
                                                     : updates.tail_of(k)[column - updates.head_width()];
    }
}

}  // namespace

void dense_columns(const Context& context, const DenseColumnsArgs& args) {
    launch(context, "dense_columns", write_values, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
