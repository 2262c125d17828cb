// Threads take runs of rows.
#include "common/sparse_products.h"

#include "cpu/sparse_rows.h"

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
    if (width >= kRegisterFloats) {
        Register sums{};
        for (; i + kRegisterFloats <= width; i += kRegisterFloats)
            sums += *reinterpret_cast<const StoredRegister*>(left + i) *
                    *reinterpret_cast<const StoredRegister*>(right + i);
        ShortVector<4>::Type quarters[kRegisterFloats / 4];
        std::memcpy(quarters, &sums, sizeof sums);
        for (int q = 1; q < kRegisterFloats / 4; ++q) quarters[0] += quarters[q];
        total = (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
    }
    for (; i < width; ++i) total += left[i] * right[i];
    return total;
}

}  // namespace

void sparse_product(const Context& context, const SparseProductArgs& args) {
    const int64_t width = args.width;
    each_run(context, args.matrix.pattern, width, [&](int64_t first, int64_t last) {
        const bool biased = !args.biases.empty();
        for (int64_t k = biased ? args.clients.owner(first) : 0; first < last; ++k) {
            const int64_t end = biased ? std::min(last, args.clients.ptr[k + 1]) : last;
            const float* bias = biased ? &args.biases[k * width] : nullptr;
            multiply_sparse_rows(args.matrix, first, end, args.dense.data, width, bias, args.relu,
                                 args.out.data + first * width);
            first = end;
        }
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
