"""AlignIns (Xu et al., CVPR 2025): keep updates that are typical in their angle to the model and in their signs."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast.defenses.base import Defense, Round, Verdict
from fedtd_fast.defenses.parts import combiners, identifiers, metrics, numerics
from fedtd_fast.defenses.parts.limits import count_of
from fedtd_fast.settings import Positive
from fedtd_fast.updates import Updates


@dataclass
class AlignIns(Defense):
    """Signs are compared on each update's `top` share of coordinates. The radii are in standard deviations."""

    feature_names = ("cosine to the model", "sign agreement")

    top: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The share of an update's largest coordinates whose signs are compared."""
    angle_radius: Positive = 1.0
    """How far from the median an angle may be, in standard deviations."""
    sign_radius: Positive = 1.0
    """The same for the agreement of signs."""

    def aggregate(self, round: Round) -> Verdict:
        vectors = metrics.updates(round)
        angles, signs = vectors.cosines_to(round.model), self._sign_agreement(round.updates)
        accepted = identifiers.near_median(angles, self.angle_radius) & identifiers.near_median(signs, self.sign_radius)
        bound = numerics.median(vectors.lengths[accepted]) if accepted.any() else 0.0
        return combiners.clipped_mean(round, accepted, bound, torch.stack([angles, signs], 1))

    def _sign_agreement(self, updates: Updates) -> Tensor:
        majority, count = updates.sign_votes().sign(), max(1, count_of(updates.shape[1], self.top))
        agreeing = [
            (numerics.largest(block[rows].abs(), count) & (block[rows].sign() == majority)).count_nonzero(1)
            for _, block in updates.row_blocks()
            for rows in numerics.cache_blocks(len(block), 4 * block.shape[1])
        ]
        return torch.cat(agreeing).double() / count
