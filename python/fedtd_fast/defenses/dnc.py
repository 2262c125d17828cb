"""Divide and conquer (Shejwalkar and Houmansadr, NDSS 2021): drop the updates that lie farthest along the leading
principal axis of a random sample of coordinates."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, identifiers, numerics
from fedtd_fast.defenses.parts.limits import CountingDefense
from fedtd_fast.errors import InputError
from fedtd_fast.ops.arrays import empty
from fedtd_fast.settings import Count, NonNegative
from fedtd_fast.updates import DenseUpdates, Updates, collect

FLOAT32_ROUNDING = 1e-7


@dataclass
class DnC(CountingDefense):
    """Each of `repeats` samples drops `filtered` clients per attacker. Only those that are never dropped count."""

    coordinates: Count = 10_000
    """Coordinates in a sample."""
    filtered: NonNegative = 1.0
    """Clients dropped for each attacker."""
    repeats: Count = 1
    """Samples. Only clients that none drops are averaged."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if self.filtered * self.assumed_attackers >= setup.participants:
            raise InputError(
                f"DnC would drop all {setup.participants} clients of a round: {self.filtered:g} for each of "
                f"{self.assumed_attackers} attackers. Lower defense.filtered or defense.attackers."
            )

    def aggregate(self, round: Round) -> Verdict:
        kept = max(1, len(round.updates) - math.floor(self.filtered * self.assumed_attackers))
        scores = [self._scores(round, repeat) for repeat in range(self.repeats)]
        accepted = torch.stack([identifiers.keep_lowest(score, kept) for score in scores]).all(0)
        return combiners.mean(round, accepted, scores[0])

    def _scores(self, round: Round, repeat: int) -> Tensor:
        count, width = round.updates.shape
        rng = seeds.numpy_rng(self.setup.seed, "dnc", round.number, repeat)
        sample = np.sort(rng.choice(width, min(width, self.coordinates), replace=False))
        centred = _centred_sample(round.updates, torch.from_numpy(sample).to(round.model.device))
        if count <= numerics.LARGEST_FULL_DECOMPOSITION:
            return numerics.embed_inner_products(centred.gram(), 1).flatten().square()
        norms = centred.norms()
        if not norms.any():
            return norms
        # The matrix of inner products is never formed. Its factors are scaled so that no float32 sum overflows.
        longest = norms.max()
        value, axis = numerics.leading_eigenpairs(
            lambda vector: centred.dot(centred.weighted_sum(vector / longest)) / longest, norms, 1, FLOAT32_ROUNDING
        )
        # From the rows themselves, so that equal ones get equal scores.
        return centred.dot(centred.weighted_sum(axis[:, 0] / longest)).square() / value


def _centred_sample(updates: Updates, columns: Tensor) -> Updates:
    """Centring comes first because inner products are rounded relative to the rows' lengths."""
    count = len(updates)
    mean = updates.weighted_sum(torch.full((count,), 1 / count, dtype=torch.float64, device=updates.device))[columns]

    def sample(rows: slice) -> DenseUpdates:
        out = empty(rows.stop - rows.start, len(columns), device=updates.device)
        for block in memory.blocks(len(out), 4 * updates.shape[1]):
            part = updates.run(slice(rows.start + block.start, rows.start + block.stop))
            torch.sub(part.take_columns(columns), mean, out=out[block])
        return DenseUpdates(out)

    # Counted twice, because the round's updates may already hold half of the budget.
    return collect(sample, torch.full((count,), 2 * 4 * len(columns)))
