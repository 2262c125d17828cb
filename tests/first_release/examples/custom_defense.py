"""A defense of your own: reject the updates that have pointed away from the coordinate-wise median for a while.

fedtd run --defense examples/custom_defense.py:MedianAlignment --set defense.memory=0.8
"""

from dataclasses import dataclass

import torch

from fedtd_fast.defenses.base import Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, identifiers, metrics
from fedtd_fast.defenses.parts.limits import CountingDefense
from fedtd_fast.settings import ShareBelowOne


@dataclass
class MedianAlignment(CountingDefense):
    needs = Needs.ATTACKER_COUNT | Needs.HISTORY

    memory: ShareBelowOne = 0.5  # A field is a setting, checked against its type.

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.state["suspicion"] = torch.zeros(setup.clients, dtype=torch.float64, device=setup.device)

    def aggregate(self, round: Round) -> Verdict:
        count, suspicion = len(round.updates), self.state["suspicion"]
        median = round.updates.trimmed_mean((count - 1) // 2)
        distances = 1 - metrics.updates(round).cosines_to(median)
        scores = self.memory * suspicion[round.clients] + (1 - self.memory) * distances
        suspicion[round.clients] = scores
        return combiners.mean(round, identifiers.keep_lowest(scores, count - self.tolerated(count)), scores)
