#include <algorithm>

#include "bindings/binding.h"
#include "common/order_statistics.h"

namespace fedtd {
namespace {

ColumnRun run_of(Span<const float> values, int64_t stride, int64_t start, int64_t stop) {
    require(0 <= start && start < stop && stop <= stride && values.size % stride == 0, "no such columns");
    require(stop - start <= INT32_MAX && values.size / stride <= INT32_MAX, "too many rows or columns to sort");
    return {values, values.size / stride, stride, start, stop - start};
}

bool ascend_below(Span<const int64_t> indices, int64_t limit) {
    return !indices.empty() && std::is_sorted(indices.data, indices.data + indices.size) && indices[0] >= 0 &&
           indices[indices.size - 1] < limit;
}

// The indices are read here, so they must be in the host's memory.
void require_cpu(const Context& context) { require(context.target < Target::cuda, "this kernel runs on the CPU only"); }

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("sort_rows", [](const Context& context, int64_t width, Span<int64_t> keys) {
        require(width > 0 && keys.size % width == 0, "sort_rows: keys' size");
        dispatch(FEDTD_CPU_KERNEL(sort_rows), context, {width, keys});
    });
    module.def("row_ranks", [](const Context& context, Span<const float> values, int64_t stride, int64_t start,
                               int64_t stop, Span<const int64_t> ranks, Span<float> out, Span<double> moments) {
        const ColumnRun matrix = run_of(values, stride, start, stop);
        require_cpu(context);
        require(ascend_below(ranks, matrix.count), "row_ranks: ranks must ascend within the row");
        require(out.size == matrix.rows * ranks.size && (moments.empty() || moments.size == 3 * matrix.rows),
                "row_ranks: outputs' sizes");
        dispatch(FEDTD_CPU_KERNEL(row_ranks), context, {matrix, ranks, out, moments});
    });
    module.def("row_ends",
               [](const Context& context, Span<const float> values, int64_t stride, int64_t count, Span<int32_t> out) {
                   const ColumnRun matrix = run_of(values, stride, 0, stride);
                   require(0 < count && count <= stride && out.size == 2 * matrix.rows * count, "row_ends: sizes");
                   dispatch(FEDTD_CPU_KERNEL(row_ends), context, {matrix, count, out});
               });
    module.def(
        "column_distances", [](const Context& context, Span<const float> values, int64_t stride, Span<double> out) {
            const ColumnRun matrix = run_of(values, stride, 0, stride);
            require(matrix.rows > 0 && !out.empty() && out.size % matrix.rows == 0, "column_distances: output's size");
            dispatch(FEDTD_CPU_KERNEL(column_distances), context, {matrix, out});
        });
    module.def("column_cores", [](const Context& context, Span<const float> values, int64_t stride,
                                  Span<const int64_t> chosen, int64_t dropped, Span<float> out) {
        const ColumnRun matrix = run_of(values, stride, 0, stride);
        require_cpu(context);
        require(chosen.size <= matrix.rows && ascend_below(chosen, matrix.rows), "column_cores: no such rows");
        require(0 <= dropped && dropped < chosen.size && out.size == stride, "column_cores: sizes");
        dispatch(FEDTD_CPU_KERNEL(column_cores), context, {matrix, chosen, dropped, out});
    });
}

}  // namespace fedtd
