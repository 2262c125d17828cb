// One thread for each column, so that a warp reads whole lines and no thread waits for another.
#include "common/column_statistics.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 64;

__global__ void trim_columns(ColumnStatisticsArgs args) {
    const int64_t count = args.updates.clients;
    for (int64_t column = grid_thread(); column < args.out.size; column += grid_threads()) {
        const auto key_of = [&](int64_t k) {
            return ordered(static_cast<int32_t>(__float_as_uint(args.updates.tail_of(k)[column])));
        };
        const auto value_of = [](int32_t key) { return __uint_as_float(ordered(key)); };
        int32_t low = INT32_MIN, high = INT32_MIN;
        for (int bit = 31; bit >= 0; --bit) {
            const int32_t low_trial = trial_bound(low, bit), high_trial = trial_bound(high, bit);
            int32_t below_low = 0, below_high = 0;
#pragma unroll 16
            for (int64_t k = 0; k < count; ++k) {
                const int32_t key = key_of(k);
                below_low += key < low_trial;
                below_high += key < high_trial;
            }
            if (below_low <= args.trim) low = low_trial;
            if (below_high < count - args.trim) high = high_trial;
        }
        int32_t up_to_low = 0, from_high = 0;
        double between = 0;
        for (int64_t k = 0; k < count; ++k) {
            const int32_t key = key_of(k);
            up_to_low += key <= low;
            from_high += key >= high;
            if (key > low && key < high) between += value_of(key);
        }
        args.out[column] = middle_mean(value_of(low), value_of(high), between, up_to_low, from_high, count, args.trim);
    }
}

__global__ void count_signs(ColumnStatisticsArgs args) {
    for (int64_t column = grid_thread(); column < args.out.size; column += grid_threads()) {
        int32_t votes = 0;
        for (int64_t k = 0; k < args.updates.clients; ++k) {
            const float value = args.updates.tail_of(k)[column];
            votes += (value > 0) - (value < 0);
        }
        args.out[column] = static_cast<float>(votes);
    }
}

}  // namespace

void trimmed_mean(const Context& context, const ColumnStatisticsArgs& args) {
    launch(context, "trimmed_mean", trim_columns, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

void sign_votes(const Context& context, const ColumnStatisticsArgs& args) {
    launch(context, "sign_votes", count_signs, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET
