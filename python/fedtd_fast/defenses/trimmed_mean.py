"""The coordinate-wise trimmed mean (Yin et al., ICML 2018)."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts.limits import CountingDefense, count_of
from fedtd_fast.errors import InputError


@dataclass
class TrimmedMean(CountingDefense):
    """Drops one value per attacker from each end, or the share `trim` of all values.

    If the threat model has half the clients or more attack, it trims all it can and becomes the median.
    """

    trim: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    """The share to drop from each end, in place of f."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if self.attackers is not None:
            if self.trim is not None:
                raise InputError("trimmed-mean takes defense.trim or defense.attackers, but got both.")
            self.require_participants("trimmed-mean", 2, 1)

    def aggregate(self, round: Round) -> Verdict:
        present = len(round.updates)
        trim = self.tolerated(present, 2, 1) if self.trim is None else count_of(present, self.trim)
        return Verdict(round.model + round.updates.trimmed_mean(min(trim, (present - 1) // 2)))
