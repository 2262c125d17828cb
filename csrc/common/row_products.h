// For each client, in one pass and in float64: the inner product of what it stores (own rows and tail, without the
// shared part) with a vector, and with itself.
#pragma once

#include "common/update_matrix.h"

namespace fedtd {

struct RowProductsArgs {
    UpdateMatrix updates;
    Span<const float> vector;  // [columns], or [head_width] to leave the tail out of the first product
    Span<double> dots;         // [clients]
    Span<double> squares;      // [clients]

    FEDTD_INLINE bool vector_has_tail() const { return vector.size > updates.head_width(); }
};

FEDTD_DECLARE_KERNEL(row_products, RowProductsArgs);

}  // namespace fedtd
