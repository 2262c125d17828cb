"""Norm clipping, and weak differential privacy, which adds noise to it (Sun et al. 2019)."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense, Round, Verdict
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.settings import NonNegative, Positive


@dataclass
class NormClip(Defense):
    """The paper fixes `bound` for each task. No number suits every model, so the default is the round's median norm."""

    feature_names = ("length",)

    bound: Positive | None = None
    """The longest update. Unset, the round's median norm."""

    def aggregate(self, round: Round) -> Verdict:
        norms = round.updates.norms()
        factors = combiners.clip_factors(norms, self.bound or numerics.median(norms))
        return combiners.weighted_sum(round, factors / len(norms), features=norms)


@dataclass
class WeakDP(NormClip):
    """`noise` is the standard deviation added to each coordinate of the mean."""

    noise: NonNegative = 0.025
    """The standard deviation added to each coordinate."""

    def aggregate(self, round: Round) -> Verdict:
        return combiners.with_noise(super().aggregate(round), self.noise, self.setup.seed, round)
