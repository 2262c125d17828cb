"""Triggers with random wiring (Zhang, Jia, Wang and Gong, 2021). They change edges and leave the features."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.attacks.generators.generator import pairs
from fedtd_fast.attacks.rewiring.attack import Rewiring, RewiringAttack
from fedtd_fast.attacks.subgraphs import shapes
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.settings import Count, Share


@dataclass
class RandomShape(RewiringAttack):
    """Each attacker draws one shape for all of its victims."""

    @abstractmethod
    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        """`count` adjacency matrices."""

    def fit(self) -> None:
        clients, device = len(self.setup.clients), self.own.device
        memory.require(8 * clients * self.size**2, "drawing the triggers' shapes")
        drawn = self.draw(clients, seeds.torch_rng(self.setup.seed, "shapes")).to(device)
        self._shapes = drawn[self.identities()][:, *pairs(self.size, device)]

    def rewire(self, clients: WholeGraphs, victims: Tensor, nodes: Tensor) -> Rewiring:
        return Rewiring(nodes, self._shapes[clients.owners()[victims]])


@dataclass
class Renyi(RandomShape):
    """Joins each pair of trigger nodes with probability `density`."""

    density: Share = 0.8
    """The chance that two of a trigger's nodes are joined."""

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return shapes.erdos_renyi(count, self.size, self.density, rng)


@dataclass
class WattsStrogatz(RandomShape):
    """A ring of trigger nodes, each of whose edges is moved with probability `rewiring`."""

    rewiring: Share = 0.8
    """The chance that an edge of the ring is moved."""

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return shapes.watts_strogatz(count, self.size, self.rewiring, rng)


@dataclass
class BarabasiAlbert(RandomShape):
    """Grows the trigger by preferential attachment."""

    edges_per_node: Count = 3
    """Edges from each new node to earlier ones."""

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return shapes.barabasi_albert(count, self.size, self.edges_per_node, rng)
