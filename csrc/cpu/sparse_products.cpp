// A row's sum stays in registers while its entries' rows of the dense matrix stream past.
#include "common/sparse_products.h"

#include "cpu/strips.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int64_t kRowsPerTask = 256;

// body(first row, last row + 1) for runs that cover the rows.
template <class Body>
void each_run(const Context& context, const SparsePattern& pattern, int64_t width, Body body) {
    const int64_t rows = pattern.rows.count();
#pragma omp parallel for schedule(guided) num_threads(context.threads) if (pattern.columns.size * width > kWorthThreads)
    for (int64_t first = 0; first < rows; first += kRowsPerTask) body(first, std::min(first + kRowsPerTask, rows));
}

FEDTD_INLINE float dot(const float* left, const float* right, int64_t width) {
    float total = 0;
    int64_t i = 0;
    if (width >= kVectorFloats) {
        FloatVector sums{};
        for (; i + kVectorFloats <= width; i += kVectorFloats) sums += load_vector(left + i) * load_vector(right + i);
        VectorOf<4>::Type quarters[kVectorFloats / 4];
        store_vector(quarters, sums);
        for (int q = 1; q < kVectorFloats / 4; ++q) quarters[0] += quarters[q];
        total = (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
    }
    for (; i < width; ++i) total += left[i] * right[i];
    return total;
}

}  // namespace

void sparse_product(const Context& context, const SparseProductArgs& args) {
    const int64_t* offsets = args.pattern.rows.ptr.data;
    const int32_t* columns = args.pattern.columns.data;
    const float *values = args.values.data, *dense = args.dense.data;
    float* out = args.out.data;
    const int64_t width = args.width;
    each_run(context, args.pattern, width, [=](int64_t first, int64_t last) {
        each_strip(width, [=](auto zeros, int64_t column) {
            for (int64_t row = first; row < last; ++row) {
                auto sum = zeros;
                for (int64_t p = offsets[row], end = offsets[row + 1]; p < end; ++p)
                    sum.add(values[p], dense + columns[p] * width + column);
                sum.store(out + row * width + column);
            }
        });
    });
}

void pair_products(const Context& context, const PairProductsArgs& args) {
    const int64_t width = args.width;
    each_run(context, args.pattern, width, [=](int64_t first, int64_t last) {
        for (int64_t row = first; row < last; ++row) {
            for (int64_t p = args.pattern.rows.ptr[row], end = args.pattern.rows.ptr[row + 1]; p < end; ++p)
                args.out[p] =
                    dot(args.left.data + row * width, args.right.data + args.pattern.columns[p] * width, width);
        }
    });
}

}  // namespace fedtd::FEDTD_TARGET
