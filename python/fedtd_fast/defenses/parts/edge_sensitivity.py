"""How far each node's prediction moves when edges are dropped at random, under a GCN that each client trains alone.

The GCN has no self-loops, so a node whose label rests on one edge loses it together with that edge.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import memory, seeds
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.ops import ragged
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.sparse import Pattern, Sparse

HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY = 64, 0.5, 0.01, 5e-4
# A weight has a gradient, two moments and a temporary.
BYTES_PER_ROW = 5 * 4 * HIDDEN


def sensitivity(clients: ClientGraphs, classes: int, seed: int, *, steps: int, draws: int, drop: float) -> Tensor:
    """Per node, Σ KL(p ‖ q) over the draws. p is its prediction with all edges, and q without the share `drop`."""
    features, scores = clients.features, []
    entries = features.offsets.diff().long().index_fill(0, features.dense_nodes.long(), features.width)
    rows = ragged.ptr_of(entries)[clients.ptr].diff().clamp(max=features.width) + clients.ptr.diff()
    for block in memory.uneven_blocks(BYTES_PER_ROW * rows):
        numbers = torch.arange(block.start, block.stop, device=clients.device)
        scores.append(_Networks(clients.select(numbers), numbers, classes, seed).fit(steps).shifts(draws, drop))
    return torch.cat(scores)


class _Networks:
    """Each client has rows of the first layer only for the features that it holds."""

    def __init__(self, clients: ClientGraphs, numbers: Tensor, classes: int, seed: int) -> None:
        self._clients, self._numbers, self._seed = clients, numbers, seed
        self._nodes, self._edges = Segments(clients.ptr), clients.graph.edge_index()
        self._inputs, held = _inputs_by_client(clients)
        rng, width = seeds.torch_rng(seed, "edge sensitivity"), clients.features.width

        def glorot(inputs: int, outputs: int) -> Tensor:
            bound = math.sqrt(6 / (inputs + outputs))
            return torch.empty(inputs, outputs).uniform_(-bound, bound, generator=rng).to(clients.device)

        first, second = glorot(width, HIDDEN)[held], glorot(HIDDEN, classes).repeat(len(clients), 1, 1)
        biases = first.new_zeros(len(clients), HIDDEN), first.new_zeros(len(clients), classes)
        self._parameters = [values.requires_grad_() for values in (first, second, *biases)]

    @torch.enable_grad()
    def fit(self, steps: int) -> "_Networks":
        train, propagate = self._clients.has_role(Role.TRAIN), self._propagation(self._edges)
        shares = train / ragged.count(train, self._clients.ptr).clamp(min=1)[self._nodes.owner]
        labels = self._clients.labels.long().clamp(min=0)
        optimizer = torch.optim.Adam(self._parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        for step in range(steps):
            kept = self._nodes.draw(seeds.key(self._seed, "edge sensitivity", step), self._numbers, (HIDDEN,), DROPOUT)
            optimizer.zero_grad()
            (functional.nll_loss(self._predict(propagate, kept), labels, reduction="none") @ shares).backward()
            optimizer.step()
        return self

    @torch.no_grad()
    def shifts(self, draws: int, drop: float) -> Tensor:
        graph, source = self._clients.graph, self._edges[0]
        usual, by_client = self._predict(self._propagation(self._edges)), Segments(graph.offsets[graph.ptr])
        total = usual.new_zeros(len(usual))
        for draw in range(draws):
            kept = by_client.draw(seeds.key(self._seed, "dropped edges", draw), self._numbers) >= drop
            kept |= ragged.count(kept, graph.offsets)[source] == 0
            shifted = self._predict(self._propagation(self._edges[:, kept]))
            total += functional.kl_div(shifted, usual, reduction="none", log_target=True).sum(1)
        return total

    def _propagation(self, edges: Tensor) -> Callable[[Tensor], Tensor]:
        adjacency = Adjacency(edges, self._clients.graph.num_nodes)
        degrees = edges[1].bincount(minlength=adjacency.nodes)[:, None]
        scale = torch.where(degrees > 0, degrees.rsqrt(), 0)
        return lambda values: scale * adjacency.sum(scale * values)

    def _predict(self, propagate: Callable[[Tensor], Tensor], kept: Tensor | float = 1.0) -> Tensor:
        first, second, first_bias, second_bias = self._parameters
        hidden = (propagate(self._inputs @ first) + self._nodes.spread(first_bias)).relu() * kept
        return (propagate(self._nodes.matmul(hidden, second)) + self._nodes.spread(second_bias)).log_softmax(1)


def _inputs_by_client(clients: ClientGraphs) -> tuple[Sparse, Tensor]:
    """The features, with a column for each feature of each client, and the feature that each column stands for."""
    features = clients.features
    dense_rows, dense_columns = features.dense.nonzero().T
    nodes = torch.cat([ragged.owners(features.offsets), features.dense_nodes[dense_rows]])
    nodes, order = nodes.sort(stable=True)
    columns = torch.cat([features.columns, dense_columns])[order]
    values = torch.cat([features.values, features.dense[dense_rows, dense_columns]])[order]
    held, places = (clients.owners()[nodes] * features.width + columns).unique(return_inverse=True)
    offsets = ragged.ptr_of(nodes.bincount(minlength=features.num_nodes))
    return Sparse(Pattern(offsets, places, len(held)), values), held % features.width
