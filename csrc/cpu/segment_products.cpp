// Both products are one small matrix product per segment, in tiles of a few rows by one strip.
#include "common/segment_products.h"

#include <vector>

#include "cpu/strips.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// Swapping the two steps transposes it.
struct Left {
    const float* data;
    int64_t row_step, depth_step;
};

template <int Rows, class Sum>
FEDTD_INLINE void multiply_rows(Left left, int64_t row, const float* right, int64_t depth, int64_t width, float* out) {
    Sum sums[Rows];
    const float* factors = left.data + row * left.row_step;
    for (int64_t k = 0; k < depth; ++k, factors += left.depth_step, right += width) {
        Sum shared;
        shared.hold(right);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) sums[r].add(factors[r * left.row_step], shared);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) sums[r].store(out + (row + r) * width);
}

// The rows `begin` to `end` of out = left * right, where right is depth x width.
void multiply(Left left, int64_t begin, int64_t end, const float* right, int64_t depth, int64_t width, float* out) {
    each_strip(width, [=](auto strip, int64_t column) {
        using Sum = decltype(strip);
        // AVX-512 has twice the registers.
        constexpr int kRows = kRegisterFloats == 16 ? (Sum::kParts == 4 ? 6 : 8) : (Sum::kParts == 4 ? 3 : 4);
        int64_t row = begin;
        for (; row + kRows <= end; row += kRows)
            multiply_rows<kRows, Sum>(left, row, right + column, depth, width, out + column);
        for (; kRows > 4 && row + 4 <= end; row += 4)
            multiply_rows<4, Sum>(left, row, right + column, depth, width, out + column);
        for (; row < end; ++row) multiply_rows<1, Sum>(left, row, right + column, depth, width, out + column);
    });
}

// The inner products of kSide rows of `left` with as many of `right`, from their `row` and `column` on. A tile that
// passes the last row of either repeats that row.
constexpr int kSide = kRegisterFloats == 16 ? 4 : 3;

FEDTD_INLINE void inner_tile(const float* left, int64_t row, int64_t end, const float* right, int64_t column,
                             int64_t depth, int64_t width, float* out) {
    int64_t rows[kSide], columns[kSide], k = 0;
    for (int i = 0; i < kSide; ++i) rows[i] = std::min(row + i, end - 1), columns[i] = std::min(column + i, width - 1);
    const auto at = [&](const float* matrix, int64_t place)
                        FEDTD_LAMBDA { return *reinterpret_cast<const StoredRegister*>(matrix + place * depth + k); };
    Register sums[kSide][kSide] = {};
    for (; k + kRegisterFloats <= depth; k += kRegisterFloats) {
        FEDTD_UNROLL for (int i = 0; i < kSide; ++i) {
            FEDTD_UNROLL for (int j = 0; j < kSide; ++j) sums[i][j] += at(left, rows[i]) * at(right, columns[j]);
        }
    }
    for (int i = 0; i < kSide; ++i) {
        for (int j = 0; j < kSide; ++j) {
            float sum = 0;
            for (int lane = 0; lane < kRegisterFloats; ++lane) sum += sums[i][j][lane];
            for (int64_t p = k; p < depth; ++p) sum += left[rows[i] * depth + p] * right[columns[j] * depth + p];
            out[rows[i] * width + columns[j]] = sum;
        }
    }
}

// For a few long rows, inner products beat transposing the weights.
bool takes_inner_products(int64_t rows, int64_t depth) { return rows <= 64 && depth >= 1024; }

// With few segments, each is cut into slices so that every thread has work.
int slices_for(const Context& context, const Segments& segments) {
    return segments.count() < 4 * context.threads ? context.threads : 1;
}

}  // namespace

void segment_matmul(const Context& context, const SegmentMatmulArgs& args) {
    const int64_t depth = args.depth, width = args.width, slices = slices_for(context, args.segments);
#pragma omp parallel num_threads(context.threads) if (args.x.size * width > kWorthThreads)
    {
        std::vector<float> turned;
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < args.segments.count() * slices; ++task) {
            const int64_t k = task / slices, slice = task % slices;
            const int64_t first = args.segments.ptr[k], rows = args.segments.ptr[k + 1] - first;
            const float* weights = args.weights.data + k * depth * width;
            const int64_t begin = first + rows * slice / slices, end = first + rows * (slice + 1) / slices;
            if (args.transposed && takes_inner_products(rows, depth)) {
                for (int64_t column = 0; column < width; column += kSide) {
                    for (int64_t row = begin; row < end; row += kSide)
                        inner_tile(args.x.data, row, end, weights, column, depth, width, args.out.data);
                }
                continue;
            }
            if (args.transposed && rows) {
                turned.resize(depth * width);
                for (int64_t i = 0; i < depth; ++i)
                    for (int64_t j = 0; j < width; ++j) turned[i * width + j] = weights[j * depth + i];
                weights = turned.data();
            }
            multiply({args.x.data, depth, 1}, begin, end, weights, depth, width, args.out.data);
        }
    }
}

void segment_outer(const Context& context, const SegmentOuterArgs& args) {
    static constexpr float kOne = 1;
    const int64_t depth = args.depth, width = args.width, slices = slices_for(context, args.segments);
#pragma omp parallel for schedule(guided) num_threads(context.threads) if (args.right.size * depth > kWorthThreads)
    for (int64_t task = 0; task < args.segments.count() * slices; ++task) {
        const int64_t k = task / slices, slice = task % slices;
        const int64_t first = args.segments.ptr[k], rows = args.segments.ptr[k + 1] - first;
        const Left left = args.left.empty() ? Left{&kOne, 0, 0} : Left{args.left.data + first * depth, 1, depth};
        multiply(left, depth * slice / slices, depth * (slice + 1) / slices, args.right.data + first * width, rows,
                 width, args.out.data + k * depth * width);
    }
}

}  // namespace fedtd::FEDTD_TARGET
