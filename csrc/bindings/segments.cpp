// The batched trainer's kernels. Offsets and columns come from ops/segments.py and ops/sparse.py, which build them.
#include "bindings/binding.h"
#include "common/row_softmax.h"
#include "common/segment_descent.h"
#include "common/segment_draws.h"
#include "common/segment_products.h"
#include "common/sparse_products.h"

namespace fedtd {
namespace {

using Floats = Span<const float>;
using Longs = Span<const int64_t>;
using Ints = Span<const int32_t>;

Segments segments_of(Longs ptr) {
    require(!ptr.empty(), "offsets start with a 0");
    return {ptr};
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("segment_matmul", [](const Context& context, Longs ptr, int64_t rows, Floats x, Floats weights,
                                    int64_t depth, int64_t width, bool transposed, Span<float> out) {
        const Segments segments = segments_of(ptr);
        require(x.size == rows * depth && weights.size == segments.count() * depth * width && out.size == rows * width,
                "segment_matmul: needs the segments' rows, and a matrix of their width for each segment");
        dispatch(FEDTD_KERNEL(segment_matmul), context, {segments, x, weights, depth, width, transposed, out});
    });
    module.def("segment_outer", [](const Context& context, Longs ptr, int64_t rows, Floats left, Floats right,
                                   int64_t depth, int64_t width, Span<float> out) {
        const Segments segments = segments_of(ptr);
        require((left.empty() || left.size == rows * depth) && right.size == rows * width &&
                    out.size == segments.count() * depth * width,
                "segment_outer: needs the segments' rows on both sides");
        dispatch(FEDTD_KERNEL(segment_outer), context, {segments, left, right, depth, width, out});
    });
    module.def("sparse_product", [](const Context& context, Longs offsets, Ints columns, int64_t depth, Floats values,
                                    Floats dense, int64_t width, Span<float> out) {
        const Segments rows = segments_of(offsets);
        require(values.size == columns.size && dense.size == depth * width && out.size == rows.count() * width,
                "sparse_product: needs a value for each entry, and a dense row for each column");
        dispatch(FEDTD_KERNEL(sparse_product), context, {{{rows, columns}, values}, dense, width, out});
    });
    module.def("pair_products", [](const Context& context, Longs offsets, Span<const int32_t> columns, int64_t depth,
                                   Floats left, Floats right, int64_t width, Span<float> out) {
        const Segments rows = segments_of(offsets);
        require(left.size == rows.count() * width && right.size == depth * width && out.size == columns.size,
                "pair_products: needs a dense row for each row and each column");
        dispatch(FEDTD_KERNEL(pair_products), context, {{rows, columns}, left, right, width, out});
    });
    module.def("segment_draws", [](const Context& context, Longs ptr, int64_t rows, Longs numbers, uint64_t key,
                                   int64_t width, float dropout, Span<float> out) {
        const Segments segments = segments_of(ptr);
        require(numbers.size == segments.count() && out.size == rows * width,
                "segment_draws: needs a number for each segment");
        dispatch(FEDTD_KERNEL(segment_draws), context, {segments, numbers, key, width, dropout, {}, out});
    });
    module.def("segment_descent", [](const Context& context, Longs ptr, int64_t rows, int64_t width, Longs steps,
                                     bool adam, bool decoupled, float learning_rate, float weight_decay, float momentum,
                                     Floats gradient, Floats pulls, Floats anchors, Span<float> weights,
                                     Span<float> means, Span<float> variances, Longs nodes, Longs offsets, Ints columns,
                                     Floats values, Longs row_offsets, Ints row_nodes, Floats row_values,
                                     Floats product_gradient, Span<float> next_product) {
        const Segments segments = segments_of(ptr);
        const int64_t size = rows * width, products = (offsets.size - 1) * width;
        require(steps.size == segments.count() && (gradient.size == size || (gradient.empty() && !nodes.empty())) &&
                    weights.size == size && means.size == size && variances.size == size &&
                    (pulls.empty() || (pulls.size == steps.size && anchors.size == size)),
                "segment_descent: needs a step number for each segment, and arrays of the weights' size");
        require(nodes.empty() || (nodes.size == ptr.size && row_offsets.size == rows + 1 &&
                                  values.size == columns.size && row_values.size == row_nodes.size &&
                                  product_gradient.size == products && next_product.size == products),
                "segment_descent: needs the features by node and by row, and products with a row for each node");
        dispatch(FEDTD_KERNEL(segment_descent), context,
                 {segments,
                  width,
                  steps,
                  adam,
                  decoupled,
                  learning_rate,
                  weight_decay,
                  momentum,
                  gradient,
                  pulls,
                  anchors,
                  weights,
                  means,
                  variances,
                  {nodes},
                  {{{offsets}, columns}, values},
                  {{{row_offsets}, row_nodes}, row_values},
                  product_gradient,
                  next_product});
    });
    module.def("row_softmax", [](const Context& context, Floats values, Floats upstream, int64_t width, bool logarithm,
                                 Span<float> out) {
        require(width > 0 && out.size % width == 0 && values.size == out.size &&
                    (upstream.empty() || upstream.size == out.size),
                "row_softmax: needs arrays of one size, in whole rows");
        dispatch(FEDTD_CPU_KERNEL(row_softmax), context, {values, upstream, width, logarithm, out});
    });
}

}  // namespace fedtd
