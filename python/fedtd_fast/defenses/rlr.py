"""The robust learning rate (Ozdayi et al., AAAI 2021): step backwards wherever too few clients agree on the sign."""

from dataclasses import dataclass

import torch

from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners
from fedtd_fast.defenses.parts.limits import CountingDefense
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Index, Positive


@dataclass
class RLR(CountingDefense):
    """`threshold` counts net votes. By default it exceeds the attackers, and is at least a fifth of the clients."""

    threshold: Index | None = None
    """The net votes that a sign needs. Unset, the larger of f + 1 and ⌊K/5⌋."""
    server_rate: Positive = 1.0
    """Scales the step."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if self.threshold is None:
            self.require_participants("RLR", 1, 1)
        elif self.threshold > setup.participants:
            raise InputError(
                f"defense.threshold is {self.threshold}, which {setup.participants} clients per round can never reach."
            )

    def aggregate(self, round: Round) -> Verdict:
        present = len(round.updates)
        votes = max(self.assumed_attackers + 1, present // 5) if self.threshold is None else self.threshold
        agreed = round.updates.sign_votes().abs() >= min(votes, present)
        weights = combiners.size_shares(round, torch.ones_like(round.sizes, dtype=torch.bool))
        step = self.server_rate * round.updates.weighted_sum(weights)
        return Verdict(round.model + torch.where(agreed, step, -step), weights)
