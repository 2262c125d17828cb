"""A Barabási–Albert trigger."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.attacks.subgraphs import shapes
from fedtd_fast.attacks.subgraphs.random_shape import RandomShapeAttack
from fedtd_fast.settings import Count


@dataclass
class BarabasiAlbert(RandomShapeAttack):
    """Grows the trigger by preferential attachment. With the defaults it is a star."""

    edges_per_node: Count = 3
    """Edges from each new node to earlier ones."""

    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        return shapes.barabasi_albert(count, self.trigger_size, self.edges_per_node, rng)
