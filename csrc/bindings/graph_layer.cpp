// A graph layer for many clients, relu(matrix * (dropout(x) * weights[client]^T) + biases[client]), and its gradients.
// Each is a few kernels behind one call, since on small clients a call from Python costs as much as a kernel.
#include "bindings/binding.h"
#include "common/gcn_weights.h"
#include "common/relu_gradient.h"
#include "common/segment_draws.h"
#include "common/sparse_products.h"

namespace fedtd {
namespace {

using Floats = Span<const float>;
using Longs = Span<const int64_t>;
using Ints = Span<const int32_t>;

// The next `size` floats of a workspace.
Span<float> take(Span<float>& memory, int64_t size) {
    require(size <= memory.size, "graph_layer: the workspace is too small");
    memory = {memory.data + size, memory.size - size};
    return {memory.data - size, size};
}

Floats to_read(Span<float> values) { return {values.data, values.size}; }

struct GraphLayer {
    Segments clients;
    Longs numbers;
    Key key;
    float dropout;
    int64_t nodes, depth, width;
    Floats x, weights;  // without weights, x is already their product
    Floats dropped, product;
    Span<float> own_dropped, own_product;

    // `saved` holds what the backward pass needs: x after dropout, and its product with the weights.
    GraphLayer(Longs ptr, Longs numbers, Key key, float dropout, int64_t nodes, int64_t depth, int64_t width, Floats x,
               Floats weights, Span<float> saved)
        : clients{ptr},
          numbers(numbers),
          key(key),
          dropout(dropout),
          nodes(nodes),
          depth(depth),
          width(width),
          x(x),
          weights(weights) {
        require(numbers.size == clients.count() && x.size == nodes * depth &&
                    (weights.empty() ? depth == width && dropout == 0 : weights.size == numbers.size * depth * width),
                "graph_layer: needs a row for each node, and weights for each client");
        own_dropped = take(saved, dropout > 0 ? x.size : 0);
        own_product = take(saved, weights.empty() ? 0 : nodes * width);
        dropped = dropout > 0 ? to_read(own_dropped) : x;
        product = weights.empty() ? x : to_read(own_product);
    }

    void drop(const Context& context, Floats values, Span<float> out) const {
        if (dropout > 0)
            dispatch(FEDTD_KERNEL(segment_draws), context, {clients, numbers, key, depth, dropout, values, out});
    }

    CsrMatrix square(Longs offsets, Ints columns, Floats values) const {
        require(offsets.size == nodes + 1 && values.size == columns.size, "graph_layer: needs a nodes x nodes matrix");
        return {{{offsets}, columns}, values};
    }
};

}  // namespace

FEDTD_BINDINGS(module) {
    module.def(
        "graph_layer", [](const Context& context, Longs ptr, Longs numbers, Key key, float dropout, int64_t nodes,
                          int64_t depth, int64_t width, Floats x, Floats weights, Span<float> saved, Longs offsets,
                          Ints columns, Floats values, Floats biases, bool relu, Span<float> out) {
            const GraphLayer layer(ptr, numbers, key, dropout, nodes, depth, width, x, weights, saved);
            require(biases.size == numbers.size * width && out.size == nodes * width,
                    "graph_layer: needs a bias for each client");
            layer.drop(context, x, layer.own_dropped);
            if (!weights.empty())
                dispatch(FEDTD_KERNEL(segment_matmul), context,
                         {layer.clients, layer.dropped, weights, depth, width, true, layer.own_product});
            dispatch(FEDTD_KERNEL(sparse_product), context,
                     {layer.square(offsets, columns, values), layer.product, width, out, layer.clients, biases, relu});
        });

    // The first matrix is the transpose. `rectified` is the layer's result if it has a ReLU. The gradient in the
    // matrix's entries is left out if it is empty.
    module.def(
        "graph_layer_gradients",
        [](const Context& context, Longs ptr, Longs numbers, Key key, float dropout, int64_t nodes, int64_t depth,
           int64_t width, Floats x, Floats weights, Span<float> saved, Longs turned_offsets, Ints turned_columns,
           Floats turned_values, Longs offsets, Ints columns, Floats rectified, Floats upstream, Span<float> scratch,
           Span<float> in_x, Span<float> in_weights, Span<float> in_biases, Span<float> in_values) {
            const GraphLayer layer(ptr, numbers, key, dropout, nodes, depth, width, x, weights, saved);
            const int64_t size = nodes * width;
            require(upstream.size == size && (rectified.empty() || rectified.size == size) && in_x.size == x.size &&
                        in_weights.size == weights.size && in_biases.size == numbers.size * width,
                    "graph_layer_gradients: each gradient needs the size of what it belongs to");
            if (!rectified.empty()) {
                const Span<float> gated = take(scratch, size);
                dispatch(FEDTD_KERNEL(relu_gradient), context, {rectified, upstream, gated});
                upstream = to_read(gated);
            }
            dispatch(FEDTD_KERNEL(segment_outer), context, {layer.clients, {}, upstream, 1, width, in_biases});
            if (!in_values.empty()) {
                const SparsePattern pattern = layer.square(offsets, columns, to_read(in_values)).pattern;
                dispatch(FEDTD_KERNEL(pair_products), context, {pattern, upstream, layer.product, width, in_values});
            }
            const Span<float> in_product = weights.empty() ? in_x : take(scratch, size);
            dispatch(FEDTD_KERNEL(sparse_product), context,
                     {layer.square(turned_offsets, turned_columns, turned_values), upstream, width, in_product});
            if (weights.empty()) return;
            dispatch(FEDTD_KERNEL(segment_outer), context,
                     {layer.clients, to_read(in_product), layer.dropped, width, depth, in_weights});
            dispatch(FEDTD_KERNEL(segment_matmul), context,
                     {layer.clients, to_read(in_product), weights, width, depth, false, in_x});
            layer.drop(context, to_read(in_x), in_x);
        });

    module.def("gcn_weights", [](const Context& context, Longs offsets, Ints columns, Ints edge_of, Floats weights,
                                 Span<float> scales, Span<float> entries, Longs column_offsets, Ints by_column,
                                 Floats entry_gradient, Span<float> weight_gradient) {
        require(offsets.size == scales.size + 1 && edge_of.size == columns.size && entries.size == columns.size &&
                    (entry_gradient.empty() || (entry_gradient.size == entries.size && by_column.size == entries.size &&
                                                column_offsets.size == offsets.size)),
                "gcn_weights: needs a scale for each row, and the other arrays by entry");
        dispatch(FEDTD_KERNEL(gcn_weights), context,
                 {{{offsets}, columns},
                  edge_of,
                  weights,
                  scales,
                  entries,
                  {{column_offsets}, by_column},
                  entry_gradient,
                  weight_gradient});
    });
}

}  // namespace fedtd
