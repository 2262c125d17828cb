"""A whole graph layer for many clients, as one call of the extension each way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedtd_fast.ops import _extension
from fedtd_fast.ops.segments import Kernel, Segments
from fedtd_fast.ops.sparse import Sparse


class GraphLayer(NamedTuple):
    """`matrix` is nodes x nodes. `dropout` applies to the inputs, with draws from `key` and the clients' `numbers`."""

    matrix: Sparse
    nodes: Segments
    numbers: Tensor
    relu: bool = False
    dropout: float = 0.0
    key: int = 0

    def __call__(self, x: Tensor, weights: Tensor | None, biases: Tensor) -> Tensor:
        """matrix·dropout(x)·weightsᵀ + biases. Without `weights` (K x out x in), `x` is already their product."""
        return _Layer.run(self, x.contiguous(), weights, biases.contiguous(), self.matrix.values)

    def in_steps(self, x: Tensor, weights: Tensor | None, biases: Tensor, values: Tensor) -> Tensor:
        """The same from operations that can be differentiated twice."""
        if self.dropout:
            x = x * self.nodes.draw(self.key, self.numbers, x.shape[1:], self.dropout)
        x = x if weights is None else self.nodes.matmul(x, weights, transposed=True)
        x = (Sparse(self.matrix.pattern, values) @ x) + self.nodes.spread(biases)
        return x.relu() if self.relu else x


class _Layer(Kernel):
    @staticmethod
    def forward(
        context: Any, layer: GraphLayer, x: Tensor, weights: Tensor | None, biases: Tensor, values: Tensor
    ) -> Tensor:
        rows, depth, width, pattern = layer.nodes.rows, x.shape[1], biases.shape[1], layer.matrix.pattern
        saved = None if weights is None else x.new_empty(rows * (width + depth * (layer.dropout > 0)))
        sizes, out = (layer.key, layer.dropout, rows, depth, width), x.new_empty(rows, width)
        context.layer, context.shared = layer, (layer.nodes.ptr, layer.numbers, *sizes, x, weights, saved)
        _extension.call(
            "graph_layer", *context.shared, pattern.offsets, pattern.columns, values, biases, layer.relu, out
        )
        context.save_for_backward(x, weights, biases, values, out if layer.relu else None)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x, weights, biases, values, rectified) = context.layer, context.saved_tensors
        if torch.is_grad_enabled():
            return None, *Kernel.gradients_of(layer.in_steps, (x, weights, biases, values), gradient)
        in_x, in_biases, scratch = torch.empty_like(x), torch.empty_like(biases), x.new_empty(2 * gradient.numel())
        in_weights = None if weights is None else torch.empty_like(weights)
        in_values = torch.empty_like(values) if context.needs_input_grad[-1] else None
        pattern, turned = layer.matrix.pattern, layer.matrix.transposed()
        matrices = turned.pattern.offsets, turned.pattern.columns, turned.values, pattern.offsets, pattern.columns
        results = in_x, in_weights, in_biases, in_values
        _extension.call(
            "graph_layer_gradients", *context.shared, *matrices, rectified, gradient.contiguous(), scratch, *results
        )
        return None, *results
