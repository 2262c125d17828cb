// Threads divide the columns, so each column is summed in the order of the clients however many threads there are.
// Every stored value is read once.
#include "common/weighted_sum.h"

#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kAhead = 4096;

// Adds the rows one after another, as separate calls would, but reads and writes the sum once.
template <int Rows>
FEDTD_INLINE void add_scaled(const double* weights, const float* const* rows, int64_t count, double* __restrict sum) {
    int64_t i = 0;
    for (; i + kVectorFloats <= count; i += kVectorFloats) {
        for (int row = 0; row < Rows; ++row) prefetch_ahead(rows[row] + i, kAhead / Rows);
        for (const int64_t at : {i, i + kVectorDoubles}) {
            DoubleVector total = load_vector<DoubleVector>(sum + at);
            for (int row = 0; row < Rows; ++row) total += weights[row] * load_widened(rows[row] + at);
            store_vector(sum + at, total);
        }
    }
    for (; i < count; ++i) {
        for (int row = 0; row < Rows; ++row) sum[i] += weights[row] * rows[row][i];
    }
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
            const double* soon = out + updates.row_ids[std::min(entry + 8, end - 1)] * width;
            for (int64_t i = 0; i < width; i += 8) __builtin_prefetch(soon + i, 1);
            const float* own = updates.own_row(entry);
            add_scaled<1>(&weight, &own, width, out + updates.row_ids[entry] * width);
        }
    }
}

// `first` is a multiple of the vector's width, so that a column meets the same instructions at any thread count.
void sum_tail(const UpdateMatrix updates, const double* weights, int64_t first, int64_t last, double* out) {
    constexpr int64_t kCachedColumns = 16384;
    constexpr int kTogether = 4;
    for (int64_t begin = first; begin < last; begin += kCachedColumns) {
        const int64_t count = std::min(kCachedColumns, last - begin);
        std::fill_n(out + begin, count, 0);
        double waiting_weights[kTogether];
        const float* waiting_rows[kTogether];
        int waiting = 0;
        for (int64_t k = 0; k < updates.clients; ++k) {
            if (weights[k] == 0) continue;
            waiting_weights[waiting] = weights[k];
            waiting_rows[waiting] = updates.tail_of(k) + begin;
            waiting = (waiting + 1) % kTogether;
            if (waiting == 0) add_scaled<kTogether>(waiting_weights, waiting_rows, count, out + begin);
        }
        for (int i = 0; i < waiting; ++i) add_scaled<1>(waiting_weights + i, waiting_rows + i, count, out + begin);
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
        const int64_t share = ceil_div(updates.tail_width, parts * kVectorFloats) * kVectorFloats;
        sum_tail(updates, weights, part * share, std::min((part + 1) * share, updates.tail_width),
                 out + updates.head_width());
    }
}

}  // namespace fedtd::FEDTD_TARGET
