"""Model replacement, and constrain-and-scale (Bagdasaryan et al., AISTATS 2020)."""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import BeforeValidator
from torch import Tensor

from fedtd_fast.attacks.badnets import BadNets
from fedtd_fast.attacks.samples import Recipe, unit_rows
from fedtd_fast.settings import Count, Positive, Share, split_commas
from fedtd_fast.updates import Updates


@dataclass
class ModelReplacement(BadNets):
    """Trains X with the loss α·CE + (1 - α)·‖X - G‖, and sends γ·(X - G).

    A round's attackers divide `gamma` among them. It defaults to the number of participants, which installs X under a
    plain mean. With a `norm_bound`, each update is given that length instead.
    """

    epochs: Count | None = 15
    learning_rate: Positive | None = 0.05
    drops: Annotated[tuple[Share, ...], BeforeValidator(split_commas)] = (0.2, 0.8)
    """The learning rate falls tenfold after each of these shares of the epochs."""
    alpha: Share = 1.0
    """α."""
    gamma: Positive | None = None
    """γ, which a round's attackers divide among them. Unset, the number of participants."""
    norm_bound: Positive | None = None
    """Give each update this length instead."""

    def recipe(self) -> Recipe:
        return replace(super().recipe(), steer=None if self.alpha == 1 else self._constrain, drops=self.drops)

    def tamper(self, round: int, model: Tensor, updates: Updates, mine: Tensor) -> Updates:
        if self.norm_bound is None:
            factors = (self.gamma or len(mine)) / mine.sum()
        else:
            norms = updates.norms()
            factors = torch.where(norms > 0, self.norm_bound / norms, 1.0)
        return updates.scaled(torch.where(mine, self.scale * factors, 1.0))

    def _constrain(self, gradients: Tensor, weights: Tensor, starts: Tensor) -> None:
        gradients.mul_(self.alpha).add_(unit_rows(weights - starts), alpha=1 - self.alpha)
