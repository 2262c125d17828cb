"""A Watts–Strogatz trigger."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.attacks.subgraphs import shapes
from fedtd_fast.attacks.subgraphs.random_shape import RandomShapeAttack
from fedtd_fast.settings import Share


@dataclass
class WattsStrogatz(RandomShapeAttack):
    """A ring of trigger nodes, each of whose edges is moved with probability `rewiring`."""

    rewiring: Share = 0.8
    """The chance that an edge of the ring is moved."""

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return shapes.watts_strogatz(count, self.trigger_size, self.rewiring, rng)
