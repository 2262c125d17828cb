"""Attacks on accuracy. They have no trigger and no target, and replace the attackers' updates on any kind of data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.base import Attack, WithoutCraftSettings
from fedtd_fast.attacks.crafts import formulas
from fedtd_fast.attacks.crafts.craft import Craft
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Reads
from fedtd_fast.settings import Finite
from fedtd_fast.updates import Updates

# Fang et al. halve their factor from 1 until it is below this.
LEAST_FACTOR = 1e-5


@dataclass(kw_only=True)
class AccuracyAttack(WithoutCraftSettings, Attack):
    has_target = False

    craft: Literal["plain"] = "plain"
    """An attack on accuracy has no poison to shape."""

    def make_craft(self) -> Craft:
        return Craft()


@dataclass(kw_only=True)
class LineAttack(AccuracyAttack, ABC):
    """All attackers send one point of a line, which is chosen by a factor."""

    craft: Literal["plain", "tailored"] = "plain"  # type: ignore[assignment]
    """`tailored` searches in each round for the factor that moves the rule's result farthest from the honest mean."""

    @property
    def reads(self) -> Reads:
        return super().reads | (Reads.RULE if self.craft == "tailored" else Reads.REFERENCES)

    @abstractmethod
    def line(self, references: Updates, mean: Tensor) -> tuple[Callable[[float], Tensor], float]:
        """The point for each factor, and the factor of the plain attack."""

    def crafted(self, known: Knowledge) -> Crafted:
        mean = formulas.mean_of(known.honest)
        point, factor = self.line(known.honest, mean)
        if self.craft == "tailored":
            factor = formulas.line_search(lambda tried: _damage(known, mean, Crafted.by_all(point(tried))))
        return Crafted.by_all(point(factor))


@dataclass(kw_only=True)
class Alie(LineAttack):
    z: Finite = 1.5
    """The number of standard deviations. ByzFL's is 1.5, and sources differ in its sign."""

    def line(self, references: Updates, mean: Tensor) -> tuple[Callable[[float], Tensor], float]:
        deviation = formulas.deviation_of(references, mean)
        return (lambda z: mean + z * deviation), self.z


@dataclass(kw_only=True)
class Ipm(LineAttack):
    epsilon: Finite = 2.0
    """ε. A plain mean is reversed once it exceeds the number of honest clients for each attacker."""

    def line(self, references: Updates, mean: Tensor) -> tuple[Callable[[float], Tensor], float]:
        return (lambda epsilon: -epsilon * mean), self.epsilon


@dataclass(kw_only=True)
class SignFlip(Ipm):
    epsilon: Finite = field(default=1.0, init=False)


@dataclass(kw_only=True)
class MinMax(LineAttack):
    direction: Literal["deviation", "unit", "sign"] = "deviation"
    """p: each coordinate's standard `deviation`, the mean as a `unit` vector, or the mean's `sign`."""

    def longest_step(self, references: Updates, mean: Tensor, direction: Tensor) -> float:
        return formulas.min_max_step(references, mean, direction)

    def line(self, references: Updates, mean: Tensor) -> tuple[Callable[[float], Tensor], float]:
        if self.direction == "deviation":
            away = -formulas.deviation_of(references, mean)
        else:
            away = -mean.sign() if self.direction == "sign" else -mean
        step = self.longest_step(references, mean, away) * away
        return (lambda factor: mean + factor * step), 1.0


@dataclass(kw_only=True)
class MinSum(MinMax):
    def longest_step(self, references: Updates, mean: Tensor, direction: Tensor) -> float:
        return formulas.min_sum_step(references, mean, direction)


@dataclass(kw_only=True)
class Fang(AccuracyAttack):
    against: Literal["auto", "krum", "median"] = "auto"
    """The form made for `krum`, or for the `median` and the trimmed mean. `auto` tries both on the defense in each
    round, and is `median` if the attackers do not know the defense."""
    craft_guess: str = "krum"

    @property
    def reads(self) -> Reads:
        return super().reads | (Reads.RULE if self._tries_the_rule else Reads.REFERENCES)

    @property
    def _tries_the_rule(self) -> bool:
        return self.against == "krum" or (self.against == "auto" and self.knowledge != "own")

    def crafted(self, known: Knowledge) -> Crafted:
        mean = formulas.mean_of(known.honest)
        if not self._tries_the_rule:
            return self._against_the_median(known, mean)
        factor, signs = 1.0, mean.sign()
        while factor >= LEAST_FACTOR and not known.outcome(Crafted.by_all(-factor * signs)).accepts:
            factor /= 2
        against_krum = Crafted.by_all(-factor * signs)
        if self.against == "krum":
            return against_krum
        return max(against_krum, self._against_the_median(known, mean), key=lambda form: _damage(known, mean, form))

    def _against_the_median(self, known: Knowledge, mean: Tensor) -> Crafted:
        def draws(some: slice) -> Tensor:
            rngs = (seeds.torch_rng(self.setup.seed, "fang", known.round, k) for k in range(some.start, some.stop))
            return torch.stack([torch.rand(len(mean), generator=rng) for rng in rngs]).to(mean.device)

        if self.knowledge == "updates":
            low, high = formulas.extremes_of(known.honest)
            return Crafted(lambda some: formulas.beyond_extremes(mean, low, high, draws(some)))
        deviation = formulas.deviation_of(known.honest, mean)
        return Crafted(lambda some: formulas.beyond_deviations(mean, deviation, draws(some)))


def _damage(known: Knowledge, mean: Tensor, crafted: Crafted) -> float:
    distance = float((known.outcome(crafted).step - mean).double().norm())
    return distance if math.isfinite(distance) else -math.inf
