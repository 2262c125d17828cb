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
};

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
    const auto write = [&](const Columns& columns, int64_t first, int64_t count) {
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

FloatVector trimmed_mean_of(const Columns& columns, int32_t trim) {
    const int32_t count = columns.listed + columns.repeats;
    const IntVector repeated = ordered(load_vector<IntVector>(&columns.repeated));
    const auto key_of = [&](int32_t row) { return load_vector<IntVector>(columns.rows + row); };
    for (int32_t row = 0; row < columns.listed; ++row) store_vector(columns.rows + row, ordered(key_of(row)));

    IntVector low = IntVector{} + INT32_MIN, high = low;
    for (int bit = 31; bit >= 0; --bit) {
        const IntVector low_trial = trial_bound(low, bit), high_trial = trial_bound(high, bit);
        IntVector below_low = (repeated < low_trial) & columns.repeats;
        IntVector below_high = (repeated < high_trial) & columns.repeats;
#pragma GCC unroll 4
        for (int32_t row = 0; row < columns.listed; ++row) {
            count_less(below_low, key_of(row), low_trial);
            count_less(below_high, key_of(row), high_trial);
        }
        low = below_low <= trim ? low_trial : low;
        high = below_high < count - trim ? high_trial : high;
    }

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
