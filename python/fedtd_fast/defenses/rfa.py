"""RFA (Pillutla et al., IEEE TSP 2022): the geometric median, by smoothed Weiszfeld steps from the global model."""

from dataclasses import dataclass

import torch

from fedtd_fast.defenses.base import Defense, Round, Verdict
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.settings import Count, Positive


@dataclass
class RFA(Defense):
    """Clients count equally, as in this lab's FedAvg, or `by_size`. No distance counts as less than `smoothing`."""

    feature_names = ("distance",)

    iterations: Count = 3
    """Weiszfeld steps."""
    smoothing: Positive = 1e-6
    """No distance counts as less."""
    by_size: bool = False
    """Weigh clients by sample count."""

    def aggregate(self, round: Round) -> Verdict:
        updates, everyone = round.updates, torch.ones_like(round.sizes, dtype=torch.bool)
        prior = combiners.size_shares(round, everyone) if self.by_size else combiners.shares(everyone)
        distances = norms = updates.norms()
        for _ in range(self.iterations - 1):
            centre = updates.weighted_sum(combiners.shares(prior / distances.clamp(min=self.smoothing)))
            distances = numerics.distances_to(centre, updates, norms)
        weights = combiners.shares(prior / distances.clamp(min=self.smoothing))
        return combiners.weighted_sum(round, weights, features=distances)
