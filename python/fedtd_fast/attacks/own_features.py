"""A trigger written into the victim's own features, with no new node or edge. It is ours, to test guards on edges."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.attacks.relabelling import remembered
from fedtd_fast.attacks.subgraphs.nodes import NodeAttack
from fedtd_fast.attacks.subgraphs.random_shape import fixed_pattern
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops.features import Features


@dataclass
class OwnFeatures(NodeAttack):
    """Adds one sparse pattern, as long as an average row, that all attackers share."""

    def fit(self) -> None:
        self._pattern = fixed_pattern(self.own, seeds.torch_rng(self.setup.seed, "pattern")).to_dense()

    def planted(self, clients: ClientGraphs) -> ClientGraphs:
        return written(clients, self.own_nodes[self.chosen], self._pattern)

    @remembered
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        return written(clients, victims, self.volume * self._pattern)


def written(clients: ClientGraphs, victims: Tensor, pattern: Tensor) -> ClientGraphs:
    return rewritten(clients, victims, lambda rows, _: rows + pattern)


def rewritten(clients: ClientGraphs, victims: Tensor, change: Callable[[Tensor, slice], Tensor]) -> ClientGraphs:
    """`change(rows, some)` gives the new features of a run of the victims, from their dense old ones."""
    features, nodes = clients.features, torch.arange(clients.graph.num_nodes, device=clients.device)
    for block in memory.blocks(len(victims), 16 * features.width):
        features = features.followed_by(
            Features.from_matrix(change(clients.features.take(victims[block]).to_dense(), block))
        )
    nodes[victims] = len(nodes) + torch.arange(len(victims), device=clients.device)
    return replace(clients, features=features.take(nodes))
