"""CRFL's training (Xie et al., ICML 2021): after each round the whole model is clipped, and then noise is added."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.defenses.base import Defense
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.settings import NonNegative, Positive


@dataclass
class CRFL(Defense):
    """The paper scores each model before its noise, so the last round, whose model is the result, adds none."""

    start: Positive = 2.0
    """After round t the model is at most `start` + `growth` · t long."""
    growth: NonNegative = 0.1
    """What each round adds to that length."""
    bound: Positive = 15.0
    """The length at which it stops growing."""
    noise: NonNegative = 0.01
    """The standard deviation added to each parameter."""

    def after_aggregate(self, round: int, before: Tensor, after: Tensor) -> Tensor:
        trainable = after[: self.setup.layout.without_statistics().size]
        length = numerics.row_sums(trainable.double().square()).sqrt()
        clipped = after * combiners.clip_factors(length, min(self.bound, self.start + self.growth * round)).float()
        if round == self.setup.rounds:
            return clipped
        noise = torch.randn(len(after), generator=seeds.torch_rng(self.setup.seed, "crfl", round))
        return clipped + self.noise * noise.to(after.device)
