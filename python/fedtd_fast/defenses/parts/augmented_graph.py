"""FGGP's views of a client's graph. The random one is drawn from the edges and a sample of the other pairs."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.defenses.parts.sparse_products import Csr, pair_products, product
from fedtd_fast.ops import ragged
from fedtd_fast.ops.graphs import Graphs

# Keeps the log-odds of an edge finite.
LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class View:
    """A symmetric adjacency matrix of zeros and ones, which may carry a gradient."""

    matrix: Csr

    @classmethod
    def of(cls, offsets: Tensor, neighbors: Tensor) -> "View":
        return cls(Csr(offsets, neighbors, torch.ones(len(neighbors), device=neighbors.device)))

    @cached_property
    def edge_index(self) -> Tensor:
        every = torch.stack([ragged.owners(self.matrix.offsets), self.matrix.columns])
        return every[:, self.matrix.values > 0]

    def smoothed(self, values: Tensor) -> Tensor:
        """Â·values, as in a GCN."""
        scaled = self._scale * values
        return self._scale * (scaled + product(self.matrix, self.matrix, scaled))

    @cached_property
    def _scale(self) -> Tensor:
        return (1 + torch.segment_reduce(self.matrix.values, "sum", offsets=self.matrix.offsets)).rsqrt()[:, None]


class AugmentedGraph:
    """`augmented` is A⁺: the `real` graph, and an edge from each node to its `nearest`.

    The candidate `pairs` are the edges of A⁺, which `joined` marks, and about `strangers` random pairs per node.
    """

    def __init__(self, graph: Graphs, nearest: Tensor, strangers: int, generator: torch.Generator) -> None:
        count, self._generator = graph.num_nodes, generator
        nodes = torch.arange(count, device=graph.device).repeat_interleave(nearest.shape[1])
        edges = torch.cat([graph.edge_index(), torch.stack([nodes, nearest.flatten()])], 1)
        drawn = torch.randint(count, (2, strangers * count), generator=generator, device=graph.device)
        augmented, candidates = (Graphs.from_edge_index(some, count) for some in (edges, torch.cat([edges, drawn], 1)))
        self.real, self.augmented = (View.of(some.offsets, some.neighbors) for some in (graph, augmented))

        both_ways = candidates.edge_index()
        upper = both_ways[0] < both_ways[1]
        self.pairs = both_ways[:, upper]
        keys = _keys(self.pairs, count)
        self._pair_of = torch.searchsorted(keys, _keys(both_ways, count))
        self.joined = torch.zeros(len(keys), device=graph.device)
        self.joined[torch.searchsorted(keys, _keys(edges, count))] = 1
        self._upper = View.of(ragged.ptr_of(upper)[candidates.offsets].int(), self.pairs[1].int()).matrix
        self._symmetric = View.of(candidates.offsets, candidates.neighbors).matrix
        self._balance = sum(side / (2 * side.sum().clamp(min=1)) for side in (self.joined, 1 - self.joined))

    def scores(self, codes: Tensor) -> Tensor:
        """The entries of ZZᵀ at `pairs`."""
        return pair_products(codes, self._upper, self._symmetric, self._pair_of)

    def reconstruction_loss(self, scores: Tensor) -> Tensor:
        """Binary cross-entropy in which the edges of A⁺ and the other pairs weigh half each."""
        return (
            self._balance * functional.binary_cross_entropy_with_logits(scores, self.joined, reduction="none")
        ).sum()

    def sample(self, codes: Tensor, scores: Tensor) -> View:
        """Each pair with probability ½·ZZᵀ/max(ZZᵀ) + ½·A⁺, by straight-through relaxed Bernoulli."""
        # The largest entry of a Gram matrix is on its diagonal.
        peak = codes.square().sum(1).max().clamp(min=LEAST_PROBABILITY)
        chances = (scores / peak + self.joined) / 2
        noise = torch.rand(len(scores), generator=self._generator, device=scores.device)
        relaxed = (chances.logit(LEAST_PROBABILITY) - noise.logit(LEAST_PROBABILITY)).sigmoid()
        weights = (relaxed - relaxed.detach()) + (noise < chances)
        return View(Csr(self._symmetric.offsets, self._symmetric.columns, weights.index_select(0, self._pair_of)))


def _keys(edges: Tensor, count: int) -> Tensor:
    """The same for both directions of an edge."""
    return edges[0].minimum(edges[1]) * count + edges[0].maximum(edges[1])
