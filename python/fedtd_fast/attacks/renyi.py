"""An Erdős–Rényi trigger."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.attacks.subgraphs import shapes
from fedtd_fast.attacks.subgraphs.random_shape import RandomShapeAttack
from fedtd_fast.settings import Share


@dataclass
class Renyi(RandomShapeAttack):
    """Joins each pair of trigger nodes with probability `density`."""

    density: Share = 0.8
    """The chance that two of a trigger's nodes are joined."""

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return shapes.erdos_renyi(count, self.trigger_size, self.density, rng)
