// Each function takes the fields of an UpdateMatrix by keyword. Python has checked the values of ptr and row_ids.
#include "bindings/binding.h"
#include "common/column_statistics.h"
#include "common/dct.h"
#include "common/dense_columns.h"
#include "common/row_products.h"
#include "common/sparse_gram.h"
#include "common/weighted_sum.h"

namespace fedtd {
namespace {

using Floats = Span<const float>;

UpdateMatrix matrix_of(const py::kwargs& fields) {
    UpdateMatrix m{};
    read(fields, "clients", m.clients);
    read(fields, "features", m.features);
    read(fields, "width", m.width);
    read(fields, "tail_width", m.tail_width);
    read(fields, "shared", m.shared);
    read(fields, "shared_scale", m.shared_scale);
    read(fields, "ptr", m.ptr);
    read(fields, "row_ids", m.row_ids);
    read(fields, "values", m.values);
    read(fields, "tail", m.tail);
    require(m.width > 0 && m.shared.size == m.head_width() && m.values.size == m.row_ids.size * m.width &&
                m.tail.size == m.clients * m.tail_width &&
                (!m.features || (m.ptr.size == m.clients + 1 && m.shared_scale.size == m.clients)),
            "the parts of the updates differ in size");
    return m;
}

UpdateMatrix dense_on_cuda(const Context& context, const py::kwargs& fields) {
    const UpdateMatrix updates = matrix_of(fields);
    require(context.target < Target::cuda || !updates.features, "on CUDA this kernel takes dense updates");
    return updates;
}

DctAxis axis_of(Floats basis, int64_t kept) {
    require(kept > 0 && !basis.empty() && basis.size % kept == 0, "dct: a basis has `kept` columns");
    return {basis.size / kept, kept, basis};
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("weighted_sum", [](const Context& context, int64_t sums, Span<const double> weights, Span<double> out,
                                  const py::kwargs& fields) {
        const UpdateMatrix updates = matrix_of(fields);
        const int64_t each = sums * updates.columns();
        const bool is_sliced = context.target >= Target::cuda && each > 0 && out.size > each && out.size % each == 0;
        require(weights.size == sums * updates.clients && (out.size == each || is_sliced), "weighted_sum: sizes");
        dispatch(FEDTD_KERNEL(weighted_sum), context, {updates, sums, weights, out});
    });
    module.def("row_products", [](const Context& context, Floats vector, Span<double> dots, Span<double> squares,
                                  const py::kwargs& fields) {
        const UpdateMatrix updates = matrix_of(fields);
        require(vector.size == updates.columns() || vector.size == updates.head_width(), "row_products: vector's size");
        require(dots.size == updates.clients && squares.size == updates.clients, "row_products: outputs' sizes");
        dispatch(FEDTD_KERNEL(row_products), context, {updates, vector, dots, squares});
    });
    module.def("dense_columns", [](const Context& context, int64_t start, int64_t count, Span<const int64_t> picks,
                                   Span<float> out, const py::kwargs& fields) {
        const UpdateMatrix updates = matrix_of(fields);
        require(picks.empty() ? start >= 0 && start + count <= updates.columns() : picks.size == count,
                "dense_columns: no such columns");
        require(count >= 0 && out.size == updates.clients * count, "dense_columns: output's size");
        dispatch(FEDTD_KERNEL(dense_columns), context, {updates, start, count, picks, out});
    });
    module.def("trimmed_mean", [](const Context& context, int64_t trim, Span<float> out, const py::kwargs& fields) {
        const UpdateMatrix updates = dense_on_cuda(context, fields);
        require(out.size == updates.columns() && trim >= 0 && 2 * trim < updates.clients, "trimmed_mean: sizes");
        dispatch(FEDTD_KERNEL(trimmed_mean), context, {updates, trim, out});
    });
    module.def("sign_votes", [](const Context& context, Span<float> out, const py::kwargs& fields) {
        const UpdateMatrix updates = dense_on_cuda(context, fields);
        require(out.size == updates.columns(), "sign_votes: output's size");
        dispatch(FEDTD_KERNEL(sign_votes), context, {updates, 0, out});
    });
    module.def("sparse_gram", [](const Context& context, Floats scale, int64_t first, int64_t last, Span<double> out,
                                 const py::kwargs& fields) {
        const UpdateMatrix updates = matrix_of(fields);
        require(0 <= first && first <= last && last <= updates.clients, "sparse_gram: no such rows");
        require(scale.size == updates.clients && out.size == (last - first) * updates.clients, "sparse_gram: sizes");
        dispatch(FEDTD_KERNEL(sparse_gram), context, {updates, scale, first, last, out});
    });
    module.def("dct", [](const Context& context, Floats row_basis, int64_t rows_kept, Floats column_basis,
                         int64_t columns_kept, int64_t diagonal, Floats of_shared, Span<float> out,
                         const py::kwargs& fields) {
        const UpdateMatrix updates = matrix_of(fields);
        const DctAxis rows = axis_of(row_basis, rows_kept), columns = axis_of(column_basis, columns_kept);
        const DctArgs args{updates, rows, columns, diagonal, of_shared, out};
        const int64_t each = args.row_start(rows.kept);
        require(diagonal + 1 >= std::max(rows.kept, columns.kept), "dct: the diagonal would empty a row or column");
        require(updates.columns() <= rows.length * columns.length, "dct: the updates do not fit the matrix");
        require(out.size == updates.clients * each && of_shared.size == (updates.features ? each : 0), "dct: sizes");
        dispatch(FEDTD_CPU_KERNEL(dct), context, args);
    });
}

}  // namespace fedtd
