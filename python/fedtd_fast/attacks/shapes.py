"""Triggers with random wiring (Zhang, Jia, Wang and Gong, 2021), for nodes and for whole graphs.

Each function draws many small graphs at once, as `count` x `size` x `size` symmetric boolean matrices.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.attacks.generators.generator import pairs
from fedtd_fast.attacks.relabelling import RelabellingAttack
from fedtd_fast.settings import Count, Share


@dataclass
class RandomShape(RelabellingAttack):
    """Each attacker draws one shape for all of its victims."""

    @abstractmethod
    def draw(self, count: int, size: int, rng: torch.Generator) -> Tensor:
        """`count` adjacency matrices."""

    def shapes(self, size: int) -> Tensor:
        """For each attacker, which of `pairs(size)` are joined."""
        clients, device = len(self.setup.clients), self.own.device
        memory.require(8 * clients * size**2, "drawing the triggers' shapes")
        # Drawn for all clients, so that an attacker's shape does not depend on who else attacks.
        drawn = self.draw(clients, size, seeds.torch_rng(self.setup.seed, "shapes")).to(device)
        return drawn[self.identities()][:, *pairs(size, device)]


@dataclass
class ErdosRenyiShape(RandomShape):
    density: Share = 0.8
    """The chance that two of a trigger's nodes are joined."""

    def draw(self, count: int, size: int, rng: torch.Generator) -> Tensor:
        return erdos_renyi(count, size, self.density, rng)


@dataclass
class WattsStrogatzShape(RandomShape):
    rewiring: Share = 0.8
    """The chance that an edge of the ring is moved."""

    def draw(self, count: int, size: int, rng: torch.Generator) -> Tensor:
        return watts_strogatz(count, size, self.rewiring, rng)


@dataclass
class BarabasiAlbertShape(RandomShape):
    edges_per_node: Count = 3
    """Edges from each new node to earlier ones."""

    def draw(self, count: int, size: int, rng: torch.Generator) -> Tensor:
        return barabasi_albert(count, size, self.edges_per_node, rng)


def erdos_renyi(count: int, size: int, probability: float, rng: torch.Generator) -> Tensor:
    """A draw with no edge becomes the complete graph."""
    upper = (torch.rand(count, size, size, generator=rng) < probability).triu(1)
    upper[~upper.flatten(1).any(1)] = torch.ones(size, size, dtype=torch.bool).triu(1)
    return upper | upper.mT


def watts_strogatz(count: int, size: int, rewiring: float, rng: torch.Generator) -> Tensor:
    """A ring, each of whose edges in turn may have its far end moved to a node that the near end has no edge to."""
    itself = torch.eye(size, dtype=torch.bool)
    joined = ((itself.roll(1, 0) | itself.roll(1, 1)) & ~itself).repeat(count, 1, 1)
    for near in range(size):
        far, free = (near + 1) % size, ~(joined[:, near] | itself[near])
        moved = ((torch.rand(count, generator=rng) < rewiring) & free.any(1)).nonzero().flatten()
        new = torch.multinomial(free[moved].float(), 1, generator=rng).flatten()
        joined[moved, near, far] = joined[moved, far, near] = False
        joined[moved, near, new] = joined[moved, new, near] = True
    return joined


def barabasi_albert(count: int, size: int, edges_per_node: int, rng: torch.Generator) -> Tensor:
    """A star centred on node 0. Each later node joins distinct earlier ones, chosen in proportion to their degrees."""
    edges = min(edges_per_node, size - 1)
    joined = torch.zeros(count, size, size, dtype=torch.bool)
    joined[:, 0, 1 : edges + 1] = joined[:, 1 : edges + 1, 0] = True
    graphs = torch.arange(count)[:, None]
    for node in range(edges + 1, size):
        chosen = torch.multinomial(joined.sum(2).float(), edges, generator=rng)
        joined[graphs, node, chosen] = joined[graphs, chosen, node] = True
    return joined
