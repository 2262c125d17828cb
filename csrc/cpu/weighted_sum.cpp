// Threads divide the columns, so each column is summed in the order of the clients however many threads there are.
// Every stored value is read once.
#include "common/weighted_sum.h"

#include <algorithm>

namespace fedtd::FEDTD_TARGET {
namespace {

FEDTD_INLINE void add_scaled(double weight, const float* __restrict values, int64_t count, double* __restrict sum) {
    for (int64_t i = 0; i < count; ++i) sum[i] += weight * values[i];
}

void sum_head(const UpdateMatrix updates, const double* weights, int64_t first, int64_t last, double* out) {
    if (first == last) return;
    const int64_t width = updates.width;
    double of_shared = 0;
    for (int64_t k = 0; k < updates.clients; ++k) of_shared += weights[k] ? weights[k] * updates.shared_scale[k] : 0;
    for (int64_t i = first * width; i < last * width; ++i) out[i] = of_shared ? of_shared * updates.shared[i] : 0;
    for (int64_t k = 0; k < updates.clients; ++k) {
        const double weight = weights[k];
        if (weight == 0) continue;
        const int64_t end = updates.end(k);
        for (int64_t entry = first ? updates.seek(k, first) : updates.begin(k);
             entry < end && updates.row_ids[entry] < last; ++entry) {
            add_scaled(weight, updates.own_row(entry), width, out + updates.row_ids[entry] * width);
        }
    }
}

void sum_tail(const UpdateMatrix updates, const double* weights, int64_t first, int64_t last, double* out) {
    constexpr int64_t kCachedColumns = 16384;
    for (int64_t begin = first; begin < last; begin += kCachedColumns) {
        const int64_t count = std::min(kCachedColumns, last - begin);
        std::fill_n(out + begin, count, 0);
        for (int64_t k = 0; k < updates.clients; ++k) {
            if (weights[k] != 0) add_scaled(weights[k], updates.tail_of(k) + begin, count, out + begin);
        }
    }
}

}  // namespace

void weighted_sum(const Context& context, const WeightedSumArgs& args) {
    const UpdateMatrix& updates = args.updates;
    const int64_t parts = ceil_div(int64_t{context.threads}, std::max<int64_t>(args.sums, 1));
#pragma omp parallel for schedule(dynamic) num_threads(context.threads)
    for (int64_t task = 0; task < args.sums * parts; ++task) {
        const int64_t sum = task / parts, part = task % parts;
        const double* weights = args.weights.data + sum * updates.clients;
        double* out = args.out.data + sum * updates.columns();
        sum_head(updates, weights, updates.features * part / parts, updates.features * (part + 1) / parts, out);
        sum_tail(updates, weights, updates.tail_width * part / parts, updates.tail_width * (part + 1) / parts,
                 out + updates.head_width());
    }
}

}  // namespace fedtd::FEDTD_TARGET
