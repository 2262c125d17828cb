// A vector's worth of columns, or of rows, is sorted at once, one in each lane, by a network: Batcher's merge exchange,
// with about n·log²(n)/4 comparisons of whole vectors and no branch on the values. Sums over the sorted values are in
// float64.
#include <numeric>

#include "common/column_statistics.h"
#include "common/order_statistics.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// Knuth's algorithm 5.2.2M.
template <class Exchange>
FEDTD_INLINE void merge_exchange(int64_t count, const Exchange& exchange) {
    int64_t top = 1;
    while (2 * top < count) top *= 2;
    for (int64_t run = top; run; run /= 2) {
        const auto pass = [&](int64_t first, int64_t distance) {
            // Every other run of indices.
            for (int64_t i = first; i + distance < count; ++i, i += (i ^ first) & run) exchange(i, i + distance);
        };
        pass(0, run);
        for (int64_t reach = top; reach > run; reach /= 2) pass(run, reach - run);
    }
}

template <class Vector>
void sort_lanes(Vector* keys, int64_t count) {
    merge_exchange(count, [keys](int64_t i, int64_t j) {
        const Vector a = keys[i], b = keys[j];
        keys[i] = b < a ? b : a, keys[j] = b < a ? a : b;
    });
}

// Lanes past the last column hold zeros.
FEDTD_INLINE IntVector load_keys(const ColumnRun& matrix, int64_t row, int64_t column) {
    const float* from = matrix.row(row) + column;
    prefetch_ahead(from, 2 * sizeof(IntVector));
    if (column + kVectorFloats <= matrix.count) return ordered(load_vector<IntVector>(from));
    IntVector bits{};
    std::memcpy(&bits, from, (matrix.count - column) * sizeof(float));
    return ordered(bits);
}

struct Widened {
    double lanes[kVectorFloats];

    explicit Widened(IntVector keys) {
        float values[kVectorFloats];
        store_vector(values, ordered(keys));
        for (int lane = 0; lane < kVectorFloats; lane += kVectorDoubles)
            store_vector(lanes + lane, load_widened(values + lane));
    }
    double operator[](int lane) const { return lanes[lane]; }
};

struct Placed {
    IntVector keys, rows;
};

// From one value to the next, the sum of distances grows by their gap times the values behind less those ahead.
void add_distances(const Placed* sorted, int64_t count, double* totals) {
    const Widened least(sorted[0].keys);
    double sums[kVectorFloats] = {};
    for (int64_t rank = 1; rank < count; ++rank) {
        const Widened value(sorted[rank].keys);
#pragma omp simd
        for (int lane = 0; lane < kVectorFloats; ++lane) sums[lane] += value[lane] - least[lane];
    }
    Widened previous = least;
    for (int64_t rank = 0; rank < count; ++rank) {
        const Widened value(sorted[rank].keys);
        const auto balance = static_cast<double>(2 * rank - count);
#pragma omp simd
        for (int lane = 0; lane < kVectorFloats; ++lane) sums[lane] += balance * (value[lane] - previous[lane]);
        for (int lane = 0; lane < kVectorFloats; ++lane)
            totals[int64_t{sorted[rank].rows[lane]} * kVectorFloats + lane] += sums[lane];
        previous = value;
    }
}

// The values that stay are a run of the sorted ones.
void write_cores(const IntVector* sorted, int32_t count, int32_t dropped, float* means) {
    const int32_t kept = count - dropped;
    const Widened low(sorted[(count - 1) / 2]), high(sorted[count / 2]);
    double starts[kVectorFloats] = {}, sums[kVectorFloats] = {};
    for (int32_t rank = 0; rank < dropped; ++rank) {
        const Widened first(sorted[rank]), beyond(sorted[rank + kept]);
#pragma omp simd
        for (int lane = 0; lane < kVectorFloats; ++lane) {
            const double median = (low[lane] + high[lane]) / 2;
            starts[lane] += median - first[lane] > beyond[lane] - median ? 1.0 : 0.0;
        }
    }
    for (int32_t rank = 0; rank < count; ++rank) {
        const Widened value(sorted[rank]);
#pragma omp simd
        for (int lane = 0; lane < kVectorFloats; ++lane)
            sums[lane] += (starts[lane] <= rank) & (rank < starts[lane] + kept) ? value[lane] : 0.0;
    }
    for (int lane = 0; lane < kVectorFloats; ++lane) means[lane] = static_cast<float>(sums[lane] / kept);
}

}  // namespace

void sort_rows(const Context& context, const SortRowsArgs& args) {
    using LongVector = int64_t __attribute__((vector_size(sizeof(DoubleVector))));
    const int64_t width = args.width, rows = args.keys.size / width;
    const Scratch<LongVector> lanes(width, context.threads);
#pragma omp parallel for num_threads(context.threads) if (rows > kVectorDoubles)
    for (int64_t first = 0; first < rows; first += kVectorDoubles) {
        LongVector* sorted = lanes.mine();
        int64_t* own[kVectorDoubles];  // Spare lanes repeat the last row.
        for (int lane = 0; lane < kVectorDoubles; ++lane)
            own[lane] = &args.keys[std::min(first + lane, rows - 1) * width];
        for (int64_t i = 0; i < width; ++i) {
            for (int lane = 0; lane < kVectorDoubles; ++lane) sorted[i][lane] = own[lane][i];
        }
        sort_lanes(sorted, width);
        for (int64_t i = 0; i < width; ++i) {
            for (int lane = 0; lane < kVectorDoubles; ++lane) own[lane][i] = sorted[i][lane];
        }
    }
}

void column_distances(const Context& context, const ColumnDistancesArgs& args) {
    const ColumnRun& matrix = args.matrix;
    const int64_t count = matrix.rows, slices = args.out.size / count;
    const int64_t width = ceil_div(ceil_div(matrix.count, slices), kVectorFloats) * kVectorFloats;
    const Scratch<Placed> columns(count, context.threads);
    const Scratch<double> lane_totals(count * kVectorFloats, context.threads);
#pragma omp parallel for num_threads(context.threads) schedule(dynamic)
    for (int64_t slice = 0; slice < slices; ++slice) {
        Placed* sorted = columns.mine();
        double* totals = lane_totals.mine();
        std::fill_n(totals, count * kVectorFloats, 0.0);
        const int64_t end = std::min((slice + 1) * width, matrix.count);
        for (int64_t column = slice * width; column < end; column += kVectorFloats) {
            for (int32_t row = 0; row < count; ++row) sorted[row] = {load_keys(matrix, row, column), IntVector{} + row};
            merge_exchange(count, [sorted](int64_t i, int64_t j) {
                const Placed a = sorted[i], b = sorted[j];
                const IntVector swap = b.keys < a.keys;
                sorted[i] = {swap ? b.keys : a.keys, swap ? b.rows : a.rows};
                sorted[j] = {swap ? a.keys : b.keys, swap ? a.rows : b.rows};
            });
            add_distances(sorted, count, totals);
        }
        for (int64_t row = 0; row < count; ++row)
            args.out[slice * count + row] =
                std::accumulate(totals + row * kVectorFloats, totals + (row + 1) * kVectorFloats, 0.0);
    }
}

void column_cores(const Context& context, const ColumnCoresArgs& args) {
    const ColumnRun& matrix = args.matrix;
    const auto count = static_cast<int32_t>(args.chosen.size);
    const Scratch<IntVector> columns(count, context.threads);
#pragma omp parallel for num_threads(context.threads) schedule(dynamic, 16)
    for (int64_t column = 0; column < matrix.count; column += kVectorFloats) {
        IntVector* sorted = columns.mine();
        for (int32_t row = 0; row < count; ++row) sorted[row] = load_keys(matrix, args.chosen[row], column);
        sort_lanes(sorted, count);
        float means[kVectorFloats];
        write_cores(sorted, count, static_cast<int32_t>(args.dropped), means);
        std::copy_n(means, std::min<int64_t>(kVectorFloats, matrix.count - column), &args.out[column]);
    }
}

}  // namespace fedtd::FEDTD_TARGET
