// A round's K × P updates as stored. Row k is [head, tail[k]]. The head, read as `features` rows of `width` values, is
// shared_scale[k] · shared plus the client's own rows. A dense matrix is all tail.
#pragma once

#include "common/search.h"

namespace fedtd {

struct UpdateMatrix {
    int64_t clients;
    int64_t features;
    int64_t width;
    int64_t tail_width;
    Span<const float> shared;        // [features, width]
    Span<const float> shared_scale;  // [clients], or empty without a head
    Span<const int64_t> ptr;         // [clients + 1] into the own rows, or empty without a head
    Span<const int32_t> row_ids;     // ascending within a client
    Span<const float> values;        // [own rows, width]
    Span<const float> tail;          // [clients, tail_width]

    FEDTD_INLINE int64_t head_width() const { return features * width; }
    FEDTD_INLINE int64_t columns() const { return head_width() + tail_width; }
    FEDTD_INLINE int64_t begin(int64_t client) const { return features ? ptr[client] : 0; }
    FEDTD_INLINE int64_t end(int64_t client) const { return features ? ptr[client + 1] : 0; }
    FEDTD_INLINE const float* own_row(int64_t entry) const { return values.data + entry * width; }
    FEDTD_INLINE const float* tail_of(int64_t client) const { return tail.data + client * tail_width; }

    // The client's first own row at or after that feature.
    FEDTD_INLINE int64_t seek(int64_t client, int64_t feature) const {
        return first_at_least(row_ids, begin(client), end(client), feature);
    }
    FEDTD_INLINE bool holds(int64_t client, int64_t entry, int64_t feature) const {
        return entry < end(client) && row_ids[entry] == feature;
    }
};

}  // namespace fedtd
