// Writes out some columns of the updates: a run of `count` from `start`, or the ascending `picks`.
#pragma once

#include "common/update_matrix.h"

namespace fedtd {

struct DenseColumnsArgs {
    UpdateMatrix updates;
    int64_t start;
    int64_t count;
    Span<const int64_t> picks;  // [count], or empty
    Span<float> out;            // [clients, count]
};

// `entry` is the client's first own row at or after the column's feature.
FEDTD_INLINE float head_value(const UpdateMatrix& updates, int64_t client, int64_t entry, int64_t feature,
                              int64_t column) {
    const bool owned = updates.holds(client, entry, feature);
    const float own = owned ? updates.own_row(entry)[column - feature * updates.width] : 0;
    return updates.shared_scale[client] * updates.shared[column] + own;
}

FEDTD_DECLARE_KERNEL(dense_columns, DenseColumnsArgs);

}  // namespace fedtd
