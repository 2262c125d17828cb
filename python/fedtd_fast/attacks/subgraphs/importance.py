"""Opt-GDBA's learned ranking of nodes, applied to the surroundings of each victim."""

import torch
from torch import Tensor, nn

from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.perceptron import perceptron, perceptron_weights
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops.graphs import Graphs

SLOTS = 16
WIDTH = 32
LAYERS = 3


def initial_weights(features: int, rng: torch.Generator) -> dict[str, Tensor]:
    """Two perceptrons: one reads a node's row of the adjacency matrix, the other its features."""
    topology = perceptron_weights("topology", [SLOTS, *[WIDTH] * LAYERS], rng)
    return topology | perceptron_weights("content", [features, *[WIDTH] * LAYERS], rng)


class Neighbourhoods:
    """Each victim and the nearest of the nodes within two hops of it. `members` is m x `SLOTS`, padded with -1."""

    def __init__(self, clients: ClientGraphs, victims: Tensor) -> None:
        self.members = _within_two_hops(clients.graph, victims)
        self._present = self.members >= 0
        self.adjacency = _joined(clients.graph, self.members).float()
        nodes, self._row = self.members.clamp(min=0).unique(return_inverse=True)
        self._features = ConstantFeatures(clients.features.take(nodes))

    def importance(self, weights: dict[str, Tensor]) -> Tensor:
        """m x `SLOTS`."""
        topology = perceptron(self.adjacency, weights, "topology").sigmoid()
        content = perceptron(self._features.times(weights["content0"][:-1]), weights, "content", projected=True).relu()
        return topology.mean(-1) * content.mean(-1).index_select(0, self._row.flatten()).view_as(self._row)

    def anchors(self, importance: Tensor, count: int) -> Tensor:
        """m x `count`: the victim, then the others by falling importance. The victim stands in for missing ones."""
        order = importance.masked_fill(~self._present, -1)[:, 1:].argsort(dim=1, descending=True, stable=True)
        others = nn.functional.pad(self.members[:, 1:].gather(1, order), (1, count), value=-1)[:, :count]
        return torch.where(others >= 0, others, self.members[:, :1])

    def indecision(self, importance: Tensor) -> Tensor:
        """The mean squared distance from importance to its own values cut into 0 and 1 at each victim's mean."""
        mean = (importance * self._present).sum(1, keepdim=True) / self._present.sum(1, keepdim=True)
        return (importance - (importance > mean).float())[self._present].square().mean()


def _within_two_hops(graph: Graphs, victims: Tensor) -> Tensor:
    first = _first_neighbors(graph, victims)
    found = torch.cat([victims[:, None], first, _first_neighbors(graph, first).flatten(1)], 1)
    ascending, order = found.sort(dim=1, stable=True)
    repeated = ascending.diff(dim=1, prepend=torch.full_like(found[:, :1], -1)) == 0
    unwanted = torch.empty_like(repeated).scatter_(1, order, repeated)
    return found.masked_fill(unwanted, -1).gather(1, unwanted.argsort(dim=1, stable=True)[:, :SLOTS])


def _first_neighbors(graph: Graphs, nodes: Tensor) -> Tensor:
    """`SLOTS` for each node, padded with -1. The node -1 has none."""
    positions = graph.offsets[nodes][..., None] + torch.arange(SLOTS, device=nodes.device)
    neighbors = nn.functional.pad(graph.neighbors, (0, 1), value=-1)
    return neighbors[positions.masked_fill(positions >= graph.offsets[nodes + 1][..., None], -1)].long()


def _joined(graph: Graphs, members: Tensor) -> Tensor:
    source, sink = graph.edge_index()
    edges = nn.functional.pad(source * 2**31 + sink, (0, 1), value=2**62)
    asked = members[:, :, None] * 2**31 + members[:, None]
    return edges[torch.searchsorted(edges, asked)] == asked
