"""Model replacement, and constrain-and-scale (Bagdasaryan et al., AISTATS 2020)."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator
from torch import Tensor

from fedtd_fast.attacks.badnets import BadNets
from fedtd_fast.attacks.base import WithoutCraftSettings
from fedtd_fast.attacks.crafts.constraints import Scaled
from fedtd_fast.attacks.crafts.craft import Craft
from fedtd_fast.attacks.samples import Recipe, unit_rows
from fedtd_fast.settings import Count, Positive, Share, split_commas


@dataclass
class ModelReplacement(WithoutCraftSettings, BadNets):
    """Trains X with the loss α·CE + (1 - α)·‖X - G‖, and sends γ·(X - G).

    A round's attackers divide `gamma` among them. It defaults to the number of participants, which installs X under a
    plain mean. With a `norm_bound`, each update is given that length instead.
    """

    limited_because = "give any trigger attack.craft=constrain instead"

    craft: Literal["constrain"] = field(default="constrain", kw_only=True)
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

    def make_craft(self) -> Craft:
        return Scaled(self.norm_bound or math.inf, self.gamma, exactly=self.norm_bound is not None)

    def _constrain(self, gradients: Tensor, weights: Tensor, starts: Tensor) -> None:
        gradients.mul_(self.alpha).add_(unit_rows(weights - starts), alpha=1 - self.alpha)
