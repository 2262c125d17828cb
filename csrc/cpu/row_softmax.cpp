// Each lane takes a row, so that no sum runs across lanes.
#include "common/row_softmax.h"

#include <algorithm>
#include <vector>

#include "cpu/lanes.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int64_t kWorthThreads = 1 << 16;

// Past the last row, a block repeats it.
void to_columns(const float* rows, int64_t count, int64_t width, float* block) {
    for (int lane = 0; lane < kLanes; ++lane) {
        const float* row = rows + std::min<int64_t>(lane, count - 1) * width;
        for (int64_t c = 0; c < width; ++c) block[c * kLanes + lane] = row[c];
    }
}

// `exponential` stops falling just above zero, where a masked logit needs zero itself.
FEDTD_INLINE Lanes exponential_or_zero(Lanes x) { return where_positive(-87.0f - x, 0.0f, exponential(x)); }

void forward(float* block, int64_t width, bool logarithm) {
    float* const end = block + width * kLanes;
    Lanes peak = load(block), total = 0.0f;
    for (const float* at = block; at < end; at += kLanes) peak = larger(peak, load(at));
    for (float* at = block; at < end; at += kLanes) {
        const Lanes shifted = load(at) - peak, power = exponential_or_zero(shifted);
        total = total + power;
        store(at, logarithm ? shifted : power);
    }
    float factors[kLanes];
    store(factors, logarithm ? total : 1.0f / total);
    if (logarithm)
        for (float& factor : factors) factor = std::log(factor);
    const Lanes factor = load(factors);
    for (float* at = block; at < end; at += kLanes) store(at, logarithm ? load(at) - factor : load(at) * factor);
}

void backward(float* block, const float* upstream, int64_t width, bool logarithm) {
    Lanes total = 0.0f;
    for (int64_t i = 0; i < width * kLanes; i += kLanes)
        total = total + (logarithm ? load(upstream + i) : load(upstream + i) * load(block + i));
    for (int64_t i = 0; i < width * kLanes; i += kLanes) {
        const Lanes result = load(block + i), slope = load(upstream + i);
        store(block + i, logarithm ? slope - exponential_or_zero(result) * total : result * (slope - total));
    }
}

}  // namespace

void row_softmax(const Context& context, const RowSoftmaxArgs& args) {
    const int64_t width = args.width, rows = args.out.size / width;
#pragma omp parallel num_threads(context.threads) if (args.out.size > kWorthThreads)
    {
        [[maybe_unused]] const FlushSubnormals flush;
        std::vector<float> block(width * kLanes), upstream(width * kLanes);
#pragma omp for
        for (int64_t first = 0; first < rows; first += kLanes) {
            const int64_t count = std::min<int64_t>(kLanes, rows - first);
            to_columns(&args.values[first * width], count, width, block.data());
            if (args.upstream.empty()) {
                forward(block.data(), width, args.logarithm);
            } else {
                to_columns(&args.upstream[first * width], count, width, upstream.data());
                backward(block.data(), upstream.data(), width, args.logarithm);
            }
            for (int64_t lane = 0; lane < count; ++lane)
                for (int64_t c = 0; c < width; ++c) args.out[(first + lane) * width + c] = block[c * kLanes + lane];
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET
