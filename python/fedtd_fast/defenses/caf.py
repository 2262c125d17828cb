"""The covariance-bound agnostic filter (Allouah et al., ICML 2025): again and again, it weighs down the updates that
lie far along the leading principal axis, and it keeps the weights under which that axis had the least variance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast import threads
from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, metrics, numerics, pairwise
from fedtd_fast.defenses.parts.limits import CountingDefense
from fedtd_fast.defenses.parts.vectors import GRAM_ROUNDING


@dataclass
class CAF(CountingDefense):
    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.require_participants("CAF", 2, 1)
        pairwise.require_room(setup.participants, "CAF")

    def aggregate(self, round: Round) -> Verdict:
        count, vectors = len(round.updates), metrics.updates(round)
        distances, enough = vectors.pairwise(vectors.squared_distances), count - 2 * self.tolerated(count, 2, 1)
        best = weights = torch.ones(count, dtype=torch.float64, device=round.model.device)
        least = math.inf
        while numerics.row_sums(weights) > enough:
            variance, places = _leading_axis(distances, combiners.shares(weights))
            if variance < least:
                least, best = variance, weights
            if not (squares := places.square() * (weights > 0)).any():
                break
            kept = 1 - squares / squares.max()
            weights = weights * kept * (kept > GRAM_ROUNDING)
        return combiners.weighted_mean(round, best)


@threads.limited_to(1)
def _leading_axis(squared_distances: pairwise.Pairwise, shares: Tensor) -> tuple[float, Tensor]:
    """The weighted covariance's top eigenvalue, and each update's place along its eigenvector, on some scale."""
    root = shares.sqrt()[:, None]

    def inner_products_times(columns: Tensor) -> Tensor:
        """Of the updates less their weighted mean. Double centring gives those from the squared distances."""
        centred = columns - shares[:, None] * columns.sum(0)
        sums = torch.cat([block @ centred for _, block in squared_distances.blocks()])
        return (shares @ sums - sums) / 2

    if not any((block @ shares * shares[rows]).any() for rows, block in squared_distances.blocks()):
        return 0.0, torch.zeros_like(shares)
    if len(shares) <= numerics.LARGEST_FULL_DECOMPOSITION:
        values, axes = torch.linalg.eigh(root * inner_products_times(root[:, 0].diag()))
    else:
        values, axes = numerics.leading_eigenpairs(
            lambda vector: (root * inner_products_times(root * vector.view(-1, 1)))[:, 0], shares, 1, GRAM_ROUNDING
        )
    return float(values[-1]), inner_products_times(root * axes[:, -1:])[:, 0]
