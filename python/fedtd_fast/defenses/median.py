"""The coordinate-wise median (Yin et al., ICML 2018). With an even count it is the mean of the two middle values."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense, Round, Verdict


@dataclass
class Median(Defense):
    def aggregate(self, round: Round) -> Verdict:
        return Verdict(round.model + round.updates.trimmed_mean((len(round.updates) - 1) // 2))
