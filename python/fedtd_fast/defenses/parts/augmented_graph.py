"""FGGP's second view of a client's graph, drawn from its edges and a sample of the other pairs."""

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.ops.graphs import Graphs

# Keeps the log-odds of an edge finite.
LEAST_PROBABILITY = 1e-6


class AugmentedGraph:
    """A⁺, which is `graph` plus an edge from each node to its `nearest`, and `strangers` random other pairs per node.

    `pairs` lists each pair once: first the `joined` edges of A⁺, then the others.
    """

    def __init__(self, graph: Graphs, nearest: Tensor, strangers: int, generator: torch.Generator) -> None:
        count, self._generator = graph.num_nodes, generator
        self.real_edges = graph.edge_index()
        nodes = torch.arange(count, device=graph.device).repeat_interleave(nearest.shape[1])
        both = torch.cat([self.real_edges, torch.stack([nodes, nearest.flatten()])], 1)
        self.edges = Graphs.from_edge_index(both, count).edge_index()

        drawn = torch.randint(count, (2, strangers * count), generator=generator, device=graph.device)
        others = Graphs.from_edge_index(drawn, count).edge_index()
        joined, others = (edges[:, edges[0] < edges[1]] for edges in (self.edges, others))
        known = functional.pad(joined[0] * count + joined[1], (0, 1), value=count * count)
        keys = others[0] * count + others[1]
        self.pairs = torch.cat([joined, others[:, known[torch.searchsorted(known, keys)] != keys]], 1)
        self.joined = joined.shape[1]

    def scores(self, codes: Tensor) -> Tensor:
        """The entries of ZZᵀ at `pairs`."""
        return (codes.index_select(0, self.pairs[0]) * codes.index_select(0, self.pairs[1])).sum(1)

    def reconstruction_loss(self, scores: Tensor) -> Tensor:
        """Binary cross-entropy in which edges and other pairs weigh half each."""
        sides = (-scores[: self.joined], scores[self.joined :])
        present, absent = (functional.softplus(side).sum() / max(1, len(side)) for side in sides)
        return (present + absent) / 2

    def sample(self, codes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Edges drawn with probability ½·ZZᵀ/max(ZZᵀ) + ½·A⁺, and weights of 1 with a straight-through gradient."""
        # The largest entry of a Gram matrix is on its diagonal.
        peak = codes.square().sum(1).max().clamp(min=LEAST_PROBABILITY)
        chances = (scores / peak + (torch.arange(len(scores), device=scores.device) < self.joined)) / 2
        noise = torch.rand(len(scores), generator=self._generator, device=scores.device)
        kept = (noise < chances).nonzero().flatten()
        relaxed = (chances[kept].logit(LEAST_PROBABILITY) - noise[kept].logit(LEAST_PROBABILITY)).sigmoid()
        pairs = self.pairs[:, kept]
        return torch.cat([pairs, pairs.flip(0)], 1), (1 + (relaxed - relaxed.detach())).repeat(2)
