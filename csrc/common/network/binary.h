// Products with features that are all 0 or 1 and fairly dense, for the CPU. Of each four rows of the other factor, all
// 16 sums are made once, and four features then cost one addition. Sixteen such tables fit in the first-level cache.
#pragma once

#include "common/network/products.h"

namespace fedtd::FEDTD_TARGET {

// words[block * rows + row] holds that row's columns from 32 * block on, lowest bit first. Rows are padded to 32 too.
struct BitMatrix {
    uint32_t* words;  // null: the features are not kept as bits
    int rows, columns;

    FEDTD_DEVICE uint32_t* at(int block, int row) const {
        return words + (int64_t{block} * ceil_div(rows, 32) * 32 + row);
    }
};

// Swaps the off-diagonal quarters, then theirs, and so on.
FEDTD_DEVICE void transpose_bits(const uint32_t* from, uint32_t* to) {
    for (int row = 0; row < 32; ++row) to[row] = from[row];
    uint32_t mask = 0xffff;
    FEDTD_UNROLL for (int half = 16; half > 0; half /= 2) {
        for (int start = 0; start < 32; start += 2 * half) {
            for (int row = start; row < start + half; ++row) {
                const uint32_t swapped = (to[row] >> half ^ to[row + half]) & mask;
                to[row] ^= swapped << half, to[row + half] ^= swapped;
            }
        }
        mask ^= mask << half / 2;
    }
}

// From a CSR matrix whose columns ascend in each row.
FEDTD_PHASE void pack_bits(const Team& team, const int* offsets, const int* columns, const BitMatrix& bits,
                           const BitMatrix& transposed) {
    const int blocks = ceil_div(bits.columns, 32);
    team.rows(ceil_div(bits.rows, 32), [&](int band) FEDTD_LAMBDA {
        for (int block = 0; block < blocks; ++block)
            for (int row = 0; row < 32; ++row) *bits.at(block, 32 * band + row) = 0;
        const int64_t step = bits.at(1, 0) - bits.words;
        for (int row = 32 * band, last = row + 32 < bits.rows ? row + 32 : bits.rows; row < last; ++row) {
            // The word stays in a register, since a store that the next turn reads back is slow.
            uint32_t word = 0, *first = bits.at(0, row);
            for (int p = offsets[row] - offsets[0], end = offsets[row + 1] - offsets[0], block = 0; p < end; ++p) {
                const int column = columns[p];
                word = (word & -uint32_t{column >> 5 == block}) | 1u << (column & 31);
                first[(block = column >> 5) * step] = word;
            }
        }
        for (int block = 0; block < blocks; ++block)
            transpose_bits(bits.at(block, 32 * band), transposed.at(band, 32 * block));
    });
}

// For the rows from `begin` to `end`, Count blocks from the `first` on, and the first Lanes of `right` and `out`.
template <int Count>
FEDTD_DEVICE void add_by_tables(const BitMatrix& bits, int first, int begin, int end, const float* right, int width,
                                float* out) {
    Lanes tables[8 * Count][16];
    for (int t = 0; t < 8 * Count; ++t) {
        tables[t][0] = 0.0f;
        FEDTD_UNROLL for (int bit = 0; bit < 4; ++bit) {
            const int64_t row = 32 * first + 4 * t + bit;
            const Lanes next = row < bits.columns ? load(right + row * width) : Lanes(0.0f);
            for (int k = 0; k < 1 << bit; ++k) tables[t][(1 << bit) + k] = tables[t][k] + next;
        }
    }
    const uint32_t *words = bits.at(first, 0), *next_words = bits.at(first + Count - 1, 0);
    for (int64_t row = begin; row < end; ++row) {
        // An entry's place in bytes comes from one rotation and one mask.
        const auto entry = [&](int t) FEDTD_LAMBDA {
            const uint32_t word = (t < 8 ? words : next_words)[row], turn = (4 * t + 26) % 32;
            const uint32_t place = (word >> turn | word << (32 - turn)) & 15 * sizeof(Lanes);
            return *reinterpret_cast<const Lanes*>(reinterpret_cast<const char*>(tables[t]) + place);
        };
        Lanes even = load(out + row * width) + entry(0), odd = entry(1);
        FEDTD_UNROLL for (int t = 2; t < 8 * Count; t += 2) even = even + entry(t), odd = odd + entry(t + 1);
        store(out + row * width, even + odd);
    }
}

// out += bits * right
FEDTD_PHASE void add_binary_product(const Team& team, const BitMatrix& matrix, const float* right, int width,
                                    float* out) {
    constexpr int kRowsAtOnce = 1024;  // so that their sums stay in the second-level cache
    const BitMatrix bits = matrix;
    team.rows(ceil_div(bits.rows, kRowsAtOnce), [=](int run) FEDTD_LAMBDA {
        const int begin = run * kRowsAtOnce, end = bits.rows - begin < kRowsAtOnce ? bits.rows : begin + kRowsAtOnce;
        for (int column = 0, blocks = ceil_div(bits.columns, 32); column < width; column += kLanes) {
            for (int block = 0; block + 1 < blocks; block += 2)
                add_by_tables<2>(bits, block, begin, end, right + column, width, out + column);
            if (blocks % 2) add_by_tables<1>(bits, blocks - 1, begin, end, right + column, width, out + column);
        }
    });
}

}  // namespace fedtd::FEDTD_TARGET
