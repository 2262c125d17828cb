// A vector's worth of columns is gathered into cache and reduced there. Clients with no row of their own at a feature
// nearly all hold the same values there, and stand as one row with a count: the cost follows what is stored.
#include "common/column_statistics.h"

#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// One value for each client, in each lane: `listed` rows, and `repeats` copies of `repeated`.
struct Columns {
    FloatVector* rows;
    int32_t listed;
    FloatVector repeated;
    int32_t repeats;
    IntVector* digits = nullptr;  // room for one vector for each two rows
};

using ShortVector = int16_t __attribute__((vector_size(sizeof(IntVector))));

FEDTD_INLINE FloatVector load_some(const float* from, int64_t count) {
    if (count >= kVectorFloats) return load_vector(from);
    FloatVector vector{};
    std::memcpy(&vector, from, count * sizeof(float));
    return vector;
}

// The value that most clients have, if there is one (Boyer and Moore's vote). Any other is right too, only slower.
float usual_scale(Span<const float> scales) {
    float leader = 0;
    for (int64_t k = 0, lead = 0; k < scales.size; ++k) {
        if (lead == 0) leader = scales[k];
        lead += scales[k] == leader ? 1 : -1;
    }
    return leader;
}

// `next` holds each client's first own row at or after the feature.
Columns gather_head(const UpdateMatrix updates, int64_t feature, int64_t offset, const int64_t* next, float usual,
                    FloatVector* rows) {
    const int64_t count = updates.width - offset;
    const FloatVector shared = load_some(&updates.shared[feature * updates.width + offset], count);
    int32_t listed = 0;
    for (int64_t k = 0; k < updates.clients; ++k) {
        const float scale = updates.shared_scale[k];
        if (updates.holds(k, next[k], feature)) {
            __builtin_prefetch(updates.own_row(std::min(next[k] + 1, updates.row_ids.size - 1)) + offset, 0, 2);
            rows[listed++] = scale * shared + load_some(updates.own_row(next[k]) + offset, count);
        } else if (scale != usual) {
            rows[listed++] = scale * shared;
        }
    }
    return {rows, listed, usual * shared, static_cast<int32_t>(updates.clients - listed)};
}

Columns gather_tail(const UpdateMatrix updates, int64_t offset, FloatVector* rows) {
    for (int64_t k = 0; k < updates.clients; ++k) {
        __builtin_prefetch(updates.tail_of(k) + std::min(offset + 2 * kVectorFloats, updates.tail_width), 0, 2);
        rows[k] = load_some(updates.tail_of(k) + offset, updates.tail_width - offset);
    }
    return {rows, static_cast<int32_t>(updates.clients), FloatVector{}, 0};
}

template <class Reduce>
void reduce_columns(const Context& context, const ColumnStatisticsArgs& args, const Reduce& reduce) {
    constexpr int64_t kFeaturesPerTask = 32;
    const UpdateMatrix& updates = args.updates;
    const float usual = usual_scale(updates.shared_scale);
    const Scratch<FloatVector> rows(updates.clients, context.threads);
    const Scratch<int64_t> cursors(updates.clients, context.threads);
    const Scratch<IntVector> digits(updates.clients / 2 + 1, context.threads);
    const auto write = [&](Columns columns, int64_t first, int64_t count) {
        columns.digits = digits.mine();
        const FloatVector result = reduce(columns);
        std::memcpy(&args.out[first], &result, std::min<int64_t>(count, kVectorFloats) * sizeof(float));
    };
#pragma omp parallel num_threads(context.threads)
    {
        int64_t* next = cursors.mine();
#pragma omp for schedule(dynamic) nowait
        for (int64_t first = 0; first < updates.features; first += kFeaturesPerTask) {
            for (int64_t k = 0; k < updates.clients; ++k) next[k] = updates.seek(k, first);
            for (int64_t feature = first; feature < std::min(first + kFeaturesPerTask, updates.features); ++feature) {
                for (int64_t offset = 0; offset < updates.width; offset += kVectorFloats) {
                    write(gather_head(updates, feature, offset, next, usual, rows.mine()),
                          feature * updates.width + offset, updates.width - offset);
                }
                for (int64_t k = 0; k < updates.clients; ++k) next[k] += updates.holds(k, next[k], feature);
            }
        }
#pragma omp for schedule(dynamic, 16)
        for (int64_t offset = 0; offset < updates.tail_width; offset += kVectorFloats) {
            write(gather_tail(updates, offset, rows.mine()), updates.head_width() + offset,
                  updates.tail_width - offset);
        }
    }
}

// Puts two 16-bit digits into the halves of each lane.
FEDTD_INLINE IntVector pair_up(IntVector first, IntVector second) { return (first & 0xffff) | second * 0x10000; }

// How many of the 16-bit digits in each lane of `pairs` are below the lane's bound.
FEDTD_INLINE IntVector count_below(const IntVector* pairs, int32_t count, IntVector bound) {
    constexpr int32_t kRun = 8192;  // keeps the counts within 16 bits
    const ShortVector bounds = reinterpret_cast<ShortVector>(pair_up(bound, bound));
    const auto add = [&](ShortVector& counts, int32_t pair) {
#ifdef __AVX512F__
        counts = load_vector<ShortVector>(pairs + pair) < bounds ? counts + 1 : counts;  // one masked addition
#else
        counts -= load_vector<ShortVector>(pairs + pair) < bounds;
#endif
    };
    IntVector total{};
    for (int32_t pair = 0; pair < count;) {
        const int32_t end = std::min(pair + kRun, count);
        ShortVector counts[4] = {};
        for (; pair + 4 <= end; pair += 4) {
            for (int i = 0; i < 4; ++i) add(counts[i], pair + i);
        }
        for (; pair < end; ++pair) add(counts[0], pair);
        const IntVector both = reinterpret_cast<IntVector>(counts[0] + counts[1] + counts[2] + counts[3]);
        total += (both & 0xffff) + (both >> 16);
    }
    return total;
}

// The key that has `rank` others before it. Its upper 16 bits are found first and its lower 16 after, so that a vector
// compares two rows at a time.
IntVector key_of_rank(const Columns& columns, IntVector repeated, int32_t rank) {
    const IntVector least = IntVector{} + INT16_MIN, most = IntVector{} + INT16_MAX;
    const auto key_of = [&](int32_t row) { return load_vector<IntVector>(columns.rows + row); };
    IntVector found = IntVector{} + INT32_MIN;
    const auto search = [&](int top_bit, const auto& digit_of) {
        for (int32_t row = 0; row < columns.listed; row += 2) {
            const IntVector second = row + 1 < columns.listed ? digit_of(key_of(row + 1)) : most;
            columns.digits[row / 2] = pair_up(digit_of(key_of(row)), second);
        }
        for (int bit = top_bit; bit > top_bit - 16; --bit) {
            const IntVector trial = trial_bound(found, bit);
            const IntVector below = count_below(columns.digits, ceil_div(columns.listed, 2), digit_of(trial));
            found = below + ((repeated < trial) & columns.repeats) <= rank ? trial : found;
        }
    };
    search(31, [](IntVector key) { return key >> 16; });
    const IntVector upper = found >> 16;
    search(15, [&](IntVector key) {
        return key >> 16 == upper ? (key & 0xffff) + INT16_MIN : (key >> 16 < upper ? least : most);
    });
    return found;
}

FloatVector trimmed_mean_of(const Columns& columns, int32_t trim) {
    const int32_t count = columns.listed + columns.repeats;
    const IntVector repeated = ordered(load_vector<IntVector>(&columns.repeated));
    const auto key_of = [&](int32_t row) { return load_vector<IntVector>(columns.rows + row); };
    for (int32_t row = 0; row < columns.listed; ++row) store_vector(columns.rows + row, ordered(key_of(row)));

    const IntVector low = key_of_rank(columns, repeated, trim);
    const IntVector high = 2 * trim + 1 == count ? low : key_of_rank(columns, repeated, count - 1 - trim);

    IntVector up_to_low{}, from_high{};
    double between[kVectorFloats] = {};
    const auto add = [&](IntVector key, int32_t copies) {
        up_to_low += (key <= low) & copies;
        from_high += (key >= high) & copies;
        const IntVector bits = ordered(key) & (key > low) & (key < high);
        float inside[kVectorFloats];
        store_vector(inside, bits);
#pragma omp simd
        for (int lane = 0; lane < kVectorFloats; ++lane) between[lane] += double{inside[lane]} * copies;
    };
    for (int32_t row = 0; row < columns.listed; ++row) add(key_of(row), 1);
    if (columns.repeats) add(repeated, columns.repeats);

    const IntVector low_bits = ordered(low), high_bits = ordered(high);
    const FloatVector lowest = load_vector(&low_bits), highest = load_vector(&high_bits);
    FloatVector mean{};
    for (int lane = 0; lane < kVectorFloats; ++lane) {
        mean[lane] =
            middle_mean(lowest[lane], highest[lane], between[lane], up_to_low[lane], from_high[lane], count, trim);
    }
    return mean;
}

FloatVector sign_votes_of(const Columns& columns) {
    const auto sign = [](FloatVector values) { return (values < 0) - (values > 0); };
    IntVector votes = sign(columns.repeated) * columns.repeats;
    for (int32_t row = 0; row < columns.listed; ++row) votes += sign(columns.rows[row]);
    return __builtin_convertvector(votes, FloatVector);
}

}  // namespace

void trimmed_mean(const Context& context, const ColumnStatisticsArgs& args) {
    const auto trim = static_cast<int32_t>(args.trim);
    reduce_columns(context, args, [trim](const Columns& columns) { return trimmed_mean_of(columns, trim); });
}

void sign_votes(const Context& context, const ColumnStatisticsArgs& args) {
    reduce_columns(context, args, sign_votes_of);
}

}  // namespace fedtd::FEDTD_TARGET
