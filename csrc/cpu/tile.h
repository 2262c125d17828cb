// The register tile under every matrix product here: kTileRows × kPanel outputs, built up by outer products.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/gram.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace fedtd::FEDTD_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorFloats = 16, kTileRows = 8;
#elif defined(__AVX2__)
constexpr int kVectorFloats = 8, kTileRows = 4;
#else
constexpr int kVectorFloats = 4, kTileRows = 4;
#endif
constexpr int kVectorDoubles = kVectorFloats / 2;
constexpr int kPanel = 2 * kVectorFloats;

using FloatVector = float __attribute__((vector_size(4 * kVectorFloats)));
using DoubleVector = double __attribute__((vector_size(8 * kVectorDoubles)));
using IntVector = int32_t __attribute__((vector_size(4 * kVectorFloats)));

template <class Vector = FloatVector>
FEDTD_INLINE Vector load_vector(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
FEDTD_INLINE void store_vector(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

// GCC 12 makes several instructions of the portable form.
FEDTD_INLINE DoubleVector load_widened(const float* from) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    return DoubleVector{from[0], from[1]};
#endif
}

FEDTD_INLINE double sum_of_lanes(DoubleVector vector) {
    double sum = 0;
    for (int lane = 0; lane < kVectorDoubles; ++lane) sum += vector[lane];
    return sum;
}

// The processor's own prefetcher stops at each page. An address past the end of an array is harmless here.
// Streams from memory go to the second-level cache, which can wait on many more lines at once than the first.
template <int kCacheLevel = 2>
FEDTD_INLINE void prefetch_ahead(const float* stream, int bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(stream) + bytes), 0, 4 - kCacheLevel);
}

template <int Rows = kTileRows>
struct Tile {
    FloatVector left[Rows] = {};
    FloatVector right[Rows] = {};

    // Adds the outer product of a[0:Rows] and b[0:kPanel].
    FEDTD_INLINE void add_outer(const float* a, const float* b) {
        const FloatVector b_left = load_vector(b), b_right = load_vector(b + kVectorFloats);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
            left[row] += a[row] * b_left;
            right[row] += a[row] * b_right;
        }
    }

    FEDTD_INLINE void add_left_outer(const float* a, const float* b) {
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) left[row] += a[row] * load_vector(b);
    }

    FEDTD_INLINE void store(float* to, int64_t stride) const {
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
            store_vector(to + row * stride, left[row]);
            store_vector(to + row * stride + kVectorFloats, right[row]);
        }
    }
};

// A panel is kPanel rows of a matrix, transposed to [depth, kPanel]. `a` may point at any row of its panel.
template <int Rows = kTileRows>
FEDTD_INLINE Tile<Rows> multiply_panels(const float* a, const float* b, int64_t depth) {
    Tile<Rows> tile;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) tile.add_outer(a + k * kPanel, b + k * kPanel);
    return tile;
}

// Four scaled values of each of four rows, into a panel.
FEDTD_INLINE void pack_square(const float* values, int64_t stride, const float* scales, float* panel) {
#ifdef __SSE2__
    __m128 rows[4];
    for (int row = 0; row < 4; ++row) rows[row] = _mm_loadu_ps(values + row * stride);
    _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
    for (int k = 0; k < 4; ++k) _mm_storeu_ps(panel + k * kPanel, _mm_mul_ps(rows[k], _mm_loadu_ps(scales)));
#else
    for (int k = 0; k < 4; ++k) {
        for (int row = 0; row < 4; ++row) panel[k * kPanel + row] = scales[row] * values[row * stride + k];
    }
#endif
}

// Fills a panel with `depth` scaled values of each row from `first_row` on, starting at `first_column`.
inline void pack_panel(const ScaledRows& rows, int64_t stride, int64_t first_row, int64_t first_column, int64_t depth,
                       float padding, float* __restrict panel) {
    constexpr int64_t kStep = 32;  // keeps the part being written in the first-level cache
    const int64_t count = std::min<int64_t>(kPanel, rows.count() - first_row);
    const float *values = rows.values.data + first_row * stride + first_column, *scales = rows.scale.data + first_row;
    if (count < kPanel) std::fill_n(panel, depth * kPanel, padding);
    const int64_t whole_rows = count - count % 4, whole_depth = depth - depth % kStep;
    for (int64_t begin = 0; begin < whole_depth; begin += kStep) {
        for (int64_t row = 0; row < whole_rows; row += 4) {
            for (int i = 0; i < 8; ++i) prefetch_ahead(values + (row + i / 2) * stride + begin, 256 + i % 2 * 64);
            for (int64_t k = begin; k < begin + kStep; k += 4) {
                pack_square(values + row * stride + k, stride, scales + row, panel + k * kPanel + row);
            }
        }
    }
    for (int64_t row = 0; row < count; ++row) {
        for (int64_t k = row < whole_rows ? whole_depth : 0; k < depth; ++k) {
            panel[k * kPanel + row] = scales[row] * values[row * stride + k];
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET
