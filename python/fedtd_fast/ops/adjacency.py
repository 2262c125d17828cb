"""Message passing over the edges of many clients at once, as sparse products."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.ops import _extension
from fedtd_fast.ops.segments import Kernel
from fedtd_fast.ops.sparse import Pattern, Sparse, grouped


class Adjacency:
    """Directed edges among `nodes` nodes, from `edge_index[0]` to `edge_index[1]`. Each matrix is built once."""

    weights: Tensor | None = None

    def __init__(self, edge_index: Tensor, nodes: int) -> None:
        self.edge_index, self.nodes = edge_index, nodes

    @cached_property
    def by_target(self) -> tuple[Pattern, Tensor]:
        """With a row for each target, and the edge that each entry stands for."""
        offsets, order = grouped(self.edge_index[1], self.nodes)
        return Pattern(offsets, self.edge_index[0].index_select(0, order), self.nodes), order

    @cached_property
    def with_loops(self) -> "Adjacency":
        loops = torch.arange(self.nodes, device=self.edge_index.device).expand(2, -1)
        return Adjacency(torch.cat([self.edge_index, loops], 1), self.nodes)

    def unweighted(self) -> "Adjacency":
        """For a layer that reads no weights."""
        return self

    def sum(self, values: Tensor) -> Tensor:
        """Over each node's neighbours, like `mean`."""
        return self._ones @ values

    def mean(self, values: Tensor) -> Tensor:
        return self._shares @ values

    @property
    def normalised(self) -> Sparse:
        """A GCN's matrix, with a loop at every node."""
        return self.with_loops._normalised

    @cached_property
    def _ones(self) -> Sparse:
        pattern = self.by_target[0]
        return Sparse(pattern, torch.ones(pattern.columns.shape, device=self.edge_index.device))

    @cached_property
    def _shares(self) -> Sparse:
        pattern = self.by_target[0]
        return Sparse(pattern, pattern.offsets.diff().reciprocal().index_select(0, pattern.rows))

    @cached_property
    def _normalised(self) -> Sparse:
        pattern = self.by_target[0]
        scale = pattern.offsets.diff().rsqrt()
        return Sparse(pattern, scale.index_select(0, pattern.rows) * scale.index_select(0, pattern.columns))


class WeightedAdjacency(Adjacency):
    """The same edges with weights, which may carry a gradient. A layer that reads none takes those that are not 0."""

    weights: Tensor

    def __init__(self, edges: Adjacency, weights: Tensor) -> None:
        super().__init__(edges.edge_index, edges.nodes)
        self._edges, self.weights = edges, weights

    def unweighted(self) -> Adjacency:
        return self._present

    def mean(self, values: Tensor) -> Tensor:
        return self._present.mean(values)

    def sum(self, values: Tensor) -> Tensor:
        return self._matrix @ values

    @cached_property
    def normalised(self) -> Sparse:
        pattern, order = self._edges.with_loops.by_target
        return Sparse(pattern, _GcnEntries.run(pattern, order, self.weights.contiguous()))

    @cached_property
    def _present(self) -> Adjacency:
        return Adjacency(self.edge_index[:, self.weights != 0], self.nodes)

    @cached_property
    def _matrix(self) -> Sparse:
        pattern, order = self._edges.by_target
        return Sparse(pattern, self.weights.index_select(0, order))


def _gcn_entries(pattern: Pattern, order: Tensor, weights: Tensor) -> Tensor:
    """Entry p is for edge `order[p]`, and the loops are numbered after the edges."""
    entries = functional.pad(weights, (0, pattern.height), value=1).index_select(0, order)
    scales = pattern.by_row.sum(entries).rsqrt()[:, None]
    return entries * pattern.pair_products(scales, scales)


class _GcnEntries(Kernel):
    """`_gcn_entries` in one call."""

    @staticmethod
    def forward(context: Any, pattern: Pattern, order: Tensor, weights: Tensor) -> Tensor:
        scales, entries = weights.new_empty(pattern.height), weights.new_empty(order.shape)
        _extension.call("gcn_weights", pattern.offsets, pattern.columns, order, weights, scales, entries, *[None] * 4)
        context.pattern = pattern
        context.save_for_backward(order, weights, scales, entries)
        return entries

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pattern, saved = context.pattern, context.saved_tensors
        order, weights = saved[:2]
        if torch.is_grad_enabled():
            return None, None, *Kernel.gradients_of(partial(_gcn_entries, pattern, order), [weights], gradient)
        (turned, by_column), out = pattern.transposed, torch.empty_like(weights)
        _extension.call(
            "gcn_weights",
            pattern.offsets,
            pattern.columns,
            *saved,
            turned.offsets,
            by_column,
            gradient.contiguous(),
            out,
        )
        return None, None, out
