// Quickselect for several ranks at once, on integers of the floats' order. A partition has no branch on the values, and
// with AVX-512 takes sixteen at a time. A thread owns whole rows.
#include "common/column_statistics.h"
#include "common/order_statistics.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

FEDTD_INLINE int32_t key_of(const float* value) { return ordered(load_vector<int32_t>(value)); }

struct Sides {
    int64_t less, more;
};

// Keys under the pivot move to the front of `keys`, and those over it to the front of `spare`.
Sides partition(int32_t* keys, int32_t* spare, int64_t count, int32_t pivot) {
    int64_t less = 0, more = 0, i = 0;
#ifdef __AVX512F__
    // Whole vectors are stored, since a compressing store is very slow on some processors.
    for (const __m512i pivots = _mm512_set1_epi32(pivot); i + 16 <= count; i += 16) {
        const __m512i some = _mm512_loadu_si512(keys + i);
        const __mmask16 under = _mm512_cmplt_epi32_mask(some, pivots), over = _mm512_cmpgt_epi32_mask(some, pivots);
        _mm512_storeu_si512(keys + less, _mm512_mask_compress_epi32(some, under, some));
        _mm512_storeu_si512(spare + more, _mm512_mask_compress_epi32(some, over, some));
        less += __builtin_popcount(under), more += __builtin_popcount(over);
    }
#endif
    for (; i < count; ++i) {
        const int32_t key = keys[i];
        keys[less] = spare[more] = key;
        less += key<pivot, more += key> pivot;
    }
    return {less, more};
}

FEDTD_INLINE int32_t middle(int32_t a, int32_t b, int32_t c) {
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

// The ranks still to be found, and where their keys go.
struct Wanted {
    const int64_t* ranks;
    int32_t* found;
    int64_t count;
};

// `keys` are those from rank `first` on. A row that defeats the pivots runs out of `patience`, and is sorted.
void select(int32_t* keys, int32_t* spare, int64_t count, int64_t first, Wanted wanted, int patience = 64) {
    if (!wanted.count) return;
    if (!patience) {
        std::sort(keys, keys + count);
        for (int64_t i = 0; i < wanted.count; ++i) wanted.found[i] = keys[wanted.ranks[i] - first];
        return;
    }
    const auto of_three = [&](int64_t at) {
        return middle(keys[at], keys[at + count / 9], keys[at + 2 * (count / 9)]);
    };
    const int32_t pivot = middle(of_three(0), of_three(count / 3), of_three(2 * (count / 3)));
    const auto [less, more] = partition(keys, spare, count, pivot);
    const int64_t after = first + count - more;
    int64_t lower = 0;
    while (lower < wanted.count && wanted.ranks[lower] < first + less) ++lower;
    int64_t upper = lower;
    while (upper < wanted.count && wanted.ranks[upper] < after) wanted.found[upper++] = pivot;
    select(keys, spare + more, less, first, {wanted.ranks, wanted.found, lower}, patience - 1);
    select(spare, keys + less, more, after, {wanted.ranks + upper, wanted.found + upper, wanted.count - upper},
           patience - 1);
}

// `room` holds twice the row.
void select_in_row(const float* row, int64_t count, int32_t* room, Wanted wanted) {
    for (int64_t i = 0; i < count; ++i) room[i] = key_of(row + i);
    select(room, room + count, count, 0, wanted);
}

template <class Term>
double sum_over(const float* row, int64_t count, const Term& term) {
    DoubleVector sums[4] = {};
    int64_t i = 0;
    for (; i + 4 * kVectorDoubles <= count; i += 4 * kVectorDoubles) {
        for (int part = 0; part < 4; ++part) sums[part] += term(load_widened(row + i + part * kVectorDoubles));
    }
    double sum = sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    for (; i < count; ++i) sum += term(double{row[i]});
    return sum;
}

void write_moments(const float* row, int64_t count, double* out) {
    out[0] = sum_over(row, count, [](auto x) { return x; });
    const double mean = out[0] / count;
    out[1] = sum_over(row, count, [mean](auto x) { return (x - mean) * (x - mean); });
    const float narrow = static_cast<float>(mean);
    int32_t above = 0;
    for (int64_t i = 0; i < count; ++i) above += row[i] > narrow;
    out[2] = above;
}

// The places of the `wanted` keys that are greatest after `flip`, of which the least is `cut`.
void write_end(const float* row, int64_t count, int32_t flip, int32_t cut, int32_t wanted, int32_t* out) {
    int32_t ties = wanted;
    for (int64_t i = 0; i < count; ++i) ties -= (key_of(row + i) ^ flip) > cut;
    for (int64_t begin = 0; begin < count; begin += kVectorFloats) {
        const int64_t end = std::min(begin + kVectorFloats, count);
        if (end - begin == kVectorFloats) {
            const IntVector keys = ordered(load_vector<IntVector>(row + begin)) ^ flip;
            const IntVector hits = ties ? keys >= cut : keys > cut;
            int32_t any = 0;
            for (int lane = 0; lane < kVectorFloats; ++lane) any |= hits[lane];
            if (!any) continue;
        }
        for (int64_t i = begin; i < end; ++i) {
            const int32_t key = key_of(row + i) ^ flip;
            if (key < cut || (key == cut && !ties)) continue;
            ties -= key == cut;
            *out++ = static_cast<int32_t>(i);
        }
    }
}

}  // namespace

void row_ranks(const Context& context, const RowRanksArgs& args) {
    const ColumnRun& matrix = args.matrix;
    const int64_t ranks = args.ranks.size;
    const Scratch<int32_t> room(2 * matrix.count + ranks, context.threads);
#pragma omp parallel for num_threads(context.threads) if (matrix.rows > 1)
    for (int64_t row = 0; row < matrix.rows; ++row) {
        int32_t* found = room.mine() + 2 * matrix.count;
        select_in_row(matrix.row(row), matrix.count, room.mine(), {args.ranks.data, found, ranks});
        for (int64_t i = 0; i < ranks; ++i) store_vector(&args.out[row * ranks + i], ordered(found[i]));
        if (!args.moments.empty()) write_moments(matrix.row(row), matrix.count, &args.moments[3 * row]);
    }
}

void row_ends(const Context& context, const RowEndsArgs& args) {
    const ColumnRun& matrix = args.matrix;
    const int64_t least = args.count - 1, greatest = matrix.count - args.count;
    const int64_t ranks[] = {std::min(least, greatest), std::max(least, greatest)};
    const Scratch<int32_t> room(2 * matrix.count, context.threads);
#pragma omp parallel for num_threads(context.threads) if (matrix.rows > 1)
    for (int64_t row = 0; row < matrix.rows; ++row) {
        int32_t found[2];
        select_in_row(matrix.row(row), matrix.count, room.mine(), {ranks, found, 2});
        const auto count = static_cast<int32_t>(args.count);
        write_end(matrix.row(row), matrix.count, 0, found[least < greatest], count, &args.out[row * count]);
        write_end(matrix.row(row), matrix.count, -1, ~found[least > greatest], count,
                  &args.out[(matrix.rows + row) * count]);
    }
}

}  // namespace fedtd::FEDTD_TARGET
