// One thread for each client. Every stored value is read once.
#include "common/row_products.h"

#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

struct Products {
    DoubleVector dots[2] = {}, squares[2] = {};
    double odd_dots = 0, odd_squares = 0;

    FEDTD_INLINE void add(const float* values, const float* vector, int64_t count) {
        int64_t i = 0;
        for (; i + kVectorFloats <= count; i += kVectorFloats) {
            prefetch_ahead(values + i, 4096);
            for (int half = 0; half < 2; ++half) {
                const DoubleVector value = load_widened(values + i + half * kVectorDoubles);
                dots[half] += value * load_widened(vector + i + half * kVectorDoubles);
                squares[half] += value * value;
            }
        }
        for (; i < count; ++i) {
            odd_dots += double{values[i]} * vector[i];
            odd_squares += double{values[i]} * values[i];
        }
    }
    FEDTD_INLINE double dot() const { return sum_of_lanes(dots[0] + dots[1]) + odd_dots; }
    FEDTD_INLINE double square() const { return sum_of_lanes(squares[0] + squares[1]) + odd_squares; }
};

}  // namespace

void row_products(const Context& context, const RowProductsArgs& args) {
    const UpdateMatrix updates = args.updates;
    const int64_t clients_per_task = 1 + updates.clients / (16 * context.threads);
#pragma omp parallel for schedule(dynamic, clients_per_task) num_threads(context.threads) firstprivate(updates)
    for (int64_t k = 0; k < updates.clients; ++k) {
        Products head, tail;
        for (int64_t entry = updates.begin(k), end = updates.end(k); entry < end; ++entry) {
            head.add(updates.own_row(entry), args.vector.data + updates.row_ids[entry] * updates.width, updates.width);
        }
        const float* values = updates.tail_of(k);
        tail.add(values, args.vector_has_tail() ? args.vector.data + updates.head_width() : values, updates.tail_width);
        args.dots[k] = head.dot() + (args.vector_has_tail() ? tail.dot() : 0);
        args.squares[k] = head.square() + tail.square();
    }
}

}  // namespace fedtd::FEDTD_TARGET
