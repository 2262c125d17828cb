"""FGGP's views of the clients' graphs. The random one is drawn from the edges and a sample of the other pairs."""

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.ops import ragged
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.sparse import Pattern

# Keeps the log-odds of an edge finite.
LEAST_PROBABILITY = 1e-6


class AugmentedGraph:
    """`augmented` is the edge index of A⁺: the real graph and the edges `added`.

    The `pairs` are the edges of A⁺, which `joined` marks, and the `strangers`. `candidates` has them both ways.
    """

    def __init__(self, graph: Graphs, added: Tensor, strangers: Tensor) -> None:
        real = graph.edge_index()
        known = torch.cat([real[:, real[0] < real[1]], added], 1)
        # The lowest bit sorts an edge before the same pair as strangers.
        keys = ragged.sort_keys(torch.cat([_keys(known), _keys(strangers[:, strangers[0] != strangers[1]]) + 1]))
        keys = keys[functional.pad((keys >> 1).diff() != 0, (1, 0), value=True)[: len(keys)]]
        self.pairs, is_edge = torch.stack([keys >> 32, (keys & 2**32 - 1) >> 1]), keys & 1 == 0
        self.joined = is_edge.float()
        self.augmented, self.candidates = _both_ways(self.pairs[:, is_edge]), _both_ways(self.pairs)

        offsets = ragged.ptr_of(self.pairs[0].bincount(minlength=graph.num_nodes))
        self._upper = Pattern(offsets, self.pairs[1], graph.num_nodes)
        self._nodes, self.by_client = Segments(graph.ptr), Segments(offsets[graph.ptr])
        edges = self.by_client.sum(self.joined)
        self._balance = 0.5 / self.by_client.spread(edges).where(
            is_edge, self.by_client.spread(self.by_client.sizes - edges)
        )

    def scores(self, codes: Tensor) -> Tensor:
        """The entries of ZZᵀ at `pairs`."""
        return self._upper.pair_products(codes, codes)

    def reconstruction_loss(self, scores: Tensor) -> Tensor:
        """Per client, binary cross-entropy in which the edges of A⁺ and the other pairs weigh half each."""
        losses = functional.binary_cross_entropy_with_logits(scores, self.joined, self._balance, reduction="none")
        return self.by_client.sum(losses)

    def sample(self, codes: Tensor, scores: Tensor, noise: Tensor) -> Tensor:
        """A weight of 0 or 1 for each of the `candidates`, from a uniform draw for each pair.

        A pair has the probability ½·ZZᵀ/max(ZZᵀ) + ½·A⁺, and a gradient by straight-through relaxed Bernoulli.
        """
        # The largest entry of a Gram matrix is on its diagonal.
        peaks = self._nodes.max(codes.square().sum(1)).clamp(min=LEAST_PROBABILITY)
        chances = (scores * self.by_client.spread(1 / peaks) + self.joined) / 2
        relaxed = (chances.logit(LEAST_PROBABILITY) - noise.logit(LEAST_PROBABILITY)).sigmoid()
        weights = (relaxed - relaxed.detach()) + (noise < chances)
        return torch.cat([weights, weights])


def _keys(edges: Tensor) -> Tensor:
    """The same for both directions of an edge."""
    return (edges[0].minimum(edges[1]) << 32) + (edges[0].maximum(edges[1]) << 1)


def _both_ways(pairs: Tensor) -> Tensor:
    return torch.cat([pairs, pairs.flip(0)], 1)
