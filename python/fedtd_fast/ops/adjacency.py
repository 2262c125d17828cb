"""Message passing over the edges of many clients at once, as sparse products."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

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
        weights = functional.pad(self.weights, (0, self.nodes), value=1).index_select(0, order)
        scale = pattern.by_row.sum(weights).rsqrt()[:, None]
        return Sparse(pattern, weights * pattern.pair_products(scale, scale))

    @cached_property
    def _present(self) -> Adjacency:
        return Adjacency(self.edge_index[:, self.weights != 0], self.nodes)

    @cached_property
    def _matrix(self) -> Sparse:
        pattern, order = self._edges.by_target
        return Sparse(pattern, self.weights.index_select(0, order))
