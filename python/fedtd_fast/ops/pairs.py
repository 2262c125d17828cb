"""Pairs of nodes within each of many graphs: those that an edge joins, and random ones among the rest.

A graph's pairs u < v are numbered row by row. The non-edge of rank r then has the number r plus the count of edges
before it, which one binary search finds. So no draw is ever rejected, however dense the graph is.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.ops import ragged
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.sparse import Pattern


def pairs_of(graphs: Graphs) -> Tensor:
    """2 x E: each edge once, with its lower end first, sorted."""
    edges = graphs.edge_index()
    return edges[:, edges[0] < edges[1]]


def pattern_of(pairs: Tensor, nodes: int) -> Pattern:
    """Of pairs that are sorted by their first end."""
    return Pattern(ragged.ptr_of(pairs[0].bincount(minlength=nodes)), pairs[1], nodes)


def edge_counts(graphs: Graphs) -> Tensor:
    return graphs.offsets[graphs.ptr].diff().long() // 2


def non_edge_counts(graphs: Graphs) -> Tensor:
    nodes = graphs.ptr.diff().long()
    return nodes * (nodes - 1) // 2 - edge_counts(graphs)


class NonEdges:
    """Draws `wanted[k]` non-edges of graph k, or none if it is complete. `counts` says how many each graph gets.

    Its non-edges are cut into that many even runs, with one draw from each. So the draws come sorted, and they repeat
    only where a graph has too few.
    """

    def __init__(self, graphs: Graphs, wanted: Tensor) -> None:
        nodes, (first, second) = torch.arange(graphs.num_nodes, device=graphs.device), pairs_of(graphs)
        self._row_starts = ragged.ptr_of(graphs.ptr[graphs.graph_of_node() + 1] - nodes - 1)
        numbers = self._row_starts[first] + second - first - 1
        self._absent_before = numbers - torch.arange(len(numbers), device=graphs.device)
        absent, self._edge_ptr = non_edge_counts(graphs), ragged.ptr_of(edge_counts(graphs))
        self.counts = wanted * (absent > 0)
        self.ptr = ptr = ragged.ptr_of(self.counts)
        owner = ragged.owners(ptr)
        place, draws, total = torch.arange(len(owner), device=graphs.device) - ptr[owner], wanted[owner], absent[owner]
        # In two parts, since place x total may overflow.
        low, high = (at * (total // draws) + at * (total % draws) // draws for at in (place, place + 1))
        self._lowest, self._lengths = ragged.ptr_of(absent)[owner] + low, (high - low).double()

    def __len__(self) -> int:
        return len(self._lowest)

    @cached_property
    def kernel_fields(self) -> dict[str, Any]:
        """Its part of `Links` in csrc/common/network/terms/terms.h."""
        return {
            "draw_ptr": self.ptr,
            "barred_ptr": self._edge_ptr,
            "lowest": self._lowest,
            "lengths": self._lengths,
            "absent_before": self._absent_before,
            "row_starts": self._row_starts,
            "most_draws": int(self.counts.max()),
        }

    def pattern(self, uniform: Tensor) -> Pattern:
        """From one number in [0, 1) for each draw."""
        ranks = self._lowest + (uniform * self._lengths).long()
        numbers = ranks + torch.searchsorted(self._absent_before, ranks, right=True)
        offsets = torch.searchsorted(numbers, self._row_starts)
        first = ragged.owners(offsets, len(numbers))
        return Pattern(offsets, numbers - self._row_starts[first] + first + 1, len(offsets) - 1)

    def pairs(self, generator: torch.Generator) -> Tensor:
        """As `pairs_of` gives them."""
        uniform = torch.rand(len(self), generator=generator, dtype=torch.float64)
        drawn = self.pattern(uniform.to(self._lowest.device))
        return torch.stack([drawn.rows, drawn.columns.long()])
