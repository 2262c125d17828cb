"""Crafts that limit how far, or in which coordinates, each attacker's own model moves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.attacks.crafts.craft import Craft
from fedtd_fast.attacks.crafts.formulas import mean_of, median_length
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Reads
from fedtd_fast.ops import ragged
from fedtd_fast.training.step import Step, Stepped
from fedtd_fast.updates import Updates


@dataclass
class Projected(Craft):
    """PGD (Wang et al., NeurIPS 2020): every step ends within `bound` / `scale` of the model that was received.

    Without a `bound`, it is the defense's if that is known, or else the median length of the references.
    """

    bound: float | None = None
    scale: float = 1.0

    @property
    def reads(self) -> Reads:
        return Reads.NOTHING if self.bound else Reads.STAND_INS | Reads.REFERENCES

    def before_training(self, stand_ins: Updates | None, bound: float | None) -> None:
        length = self.bound or bound or (torch.inf if stand_ins is None else float(median_length(stand_ins)))
        self._radius = length / (abs(self.scale) or 1)

    def after_local_step(self, step: Stepped) -> None:
        lengths = (step.weights - step.received).norm(dim=1, keepdim=True)
        step.weights.lerp_(step.received, (1 - self._radius / lengths).where(lengths > self._radius, 0))

    def crafted(self, known: Knowledge) -> Crafted:
        """The honest updates, where they are known, come only after training."""
        bound = self.bound or known.bound or median_length(known.honest)
        return Crafted(factors=factors_to(bound / (abs(self.scale) or 1), known.own).clamp(max=1))


@dataclass
class Scaled(Craft):
    """Constrain-and-scale (Bagdasaryan et al., AISTATS 2020): the attackers divide `gamma` among them, which by default
    replaces the model under a plain mean. Each update is then shortened to the bound, which is found as PGD's is.

    With `exactly`, each update is given the bound's length instead.
    """

    bound: float | None = None
    gamma: float | None = None
    exactly: bool = False

    @property
    def reads(self) -> Reads:
        return Reads.NOTHING if self.bound else Reads.REFERENCES

    def crafted(self, known: Knowledge) -> Crafted:
        factors = factors_to(self.bound or known.bound or median_length(known.honest), known.own)
        share = (self.gamma or known.participants) / len(known.own)
        return Crafted(factors=factors if self.exactly else factors.clamp(max=share))


@dataclass
class ConstrainedAndScaled(Scaled):
    """Attackers train X from the global model G on α·CE + (1 − α)·‖X − G‖, here divided by α."""

    alpha: float = 1.0

    def local_loss(self, step: Step) -> Tensor:
        # The clamp gives the distance a gradient of 0 at the first step, where X is G.
        return (1 - self.alpha) / self.alpha * step.squared_distance.clamp(min=1e-20).sqrt()


@dataclass
class Masked(Craft):
    """Neurotoxin (Zhang et al., ICML 2022): only the share `kept` of each of the model's `parts` is trained, in the
    coordinates that honest training moves least. That is read from the stand-ins, unless the attack calls `avoid`."""

    kept: float
    parts: list[slice]
    by_stand_ins: bool = True

    @property
    def reads(self) -> Reads:
        return Reads.STAND_INS if self.by_stand_ins else Reads.NOTHING

    def before_training(self, stand_ins: Updates | None, bound: float | None) -> None:
        if self.by_stand_ins:
            self.frozen: Tensor | None = None
            if stand_ins is not None:
                self.avoid(mean_of(stand_ins))

    def avoid(self, movement: Tensor) -> None:
        # As integers, floats without a sign keep their order, and are quicker to sort.
        keys = movement.float().abs().view(torch.int32).long()
        orders = (part.start + ragged.stable_sort(keys[part])[1] for part in self.parts)
        self.frozen = torch.cat([order[int(self.kept * len(order)) :] for order in orders])

    def after_local_step(self, step: Stepped) -> None:
        """Undoing the step also undoes weight decay and momentum, which a mask on the gradient would let through."""
        if self.frozen is not None:
            step.weights.index_copy_(1, self.frozen, step.received.index_select(1, self.frozen))


def factors_to(length: float | Tensor, updates: Updates) -> Tensor:
    """The factors that give each update this length."""
    norms = updates.norms()
    return torch.where(norms > 0, length / norms, 1.0)
