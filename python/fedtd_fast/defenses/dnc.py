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
from fedtd_fast.defenses.parts.limits import CountingDefense, require_pairwise
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Count, NonNegative
from fedtd_fast.updates import DenseUpdates


@dataclass
class DnC(CountingDefense):
    """Each of `repeats` samples drops `filtered` clients per attacker. Only those that are never dropped count."""

    coordinates: Count = 10_000
    filtered: NonNegative = 1.0
    repeats: Count = 1

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if self.filtered * self.assumed_attackers >= setup.participants:
            raise InputError(
                f"DnC would drop all {setup.participants} clients of a round: {self.filtered:g} for each of "
                f"{self.assumed_attackers} attackers. Lower defense.filtered or defense.attackers."
            )
        require_pairwise(setup, "DnC", matrices=2)

    def aggregate(self, round: Round) -> Verdict:
        kept = max(1, len(round.updates) - math.floor(self.filtered * self.assumed_attackers))
        scores = [self._scores(round, repeat) for repeat in range(self.repeats)]
        accepted = torch.stack([identifiers.keep_lowest(score, kept) for score in scores]).all(0)
        return combiners.mean(round, accepted, scores[0])

    def _scores(self, round: Round, repeat: int) -> Tensor:
        count, width = round.updates.shape
        rng = seeds.numpy_rng(self.setup.seed, "dnc", round.number, repeat)
        sample = np.sort(rng.choice(width, min(width, self.coordinates), replace=False))
        gram = round.model.new_zeros(count, count, dtype=torch.float64)
        for block in memory.blocks(len(sample), 4 * count):
            columns = round.updates.take_columns(torch.from_numpy(sample[block]).to(gram.device))
            gram += DenseUpdates(_centred(columns)).gram()
        return numerics.embed_inner_products(gram, 1).flatten().square()


def _centred(columns: Tensor) -> Tensor:
    """Centring comes first because inner products are rounded relative to the rows' lengths."""
    count = len(columns)
    return columns - DenseUpdates(columns).weighted_sum(columns.new_full((count,), 1 / count, dtype=torch.float64))
