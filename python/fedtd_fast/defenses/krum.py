"""Krum and Multi-Krum (Blanchard et al., NeurIPS 2017): keep the updates nearest to their K − f − 2 neighbours."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, identifiers, metrics
from fedtd_fast.defenses.parts.limits import CountingDefense
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Count


@dataclass
class Krum(CountingDefense):
    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.require_participants("Krum", 2, 3)

    def aggregate(self, round: Round) -> Verdict:
        present = len(round.updates)
        attackers = self.tolerated(present, 2, 3)
        scores = amplifiers.neighbor_distances(metrics.updates(round), max(1, present - attackers - 2))
        return combiners.mean(round, identifiers.keep_lowest(scores, self._kept(present - attackers)), scores)

    def _kept(self, honest: int) -> int:
        return 1


@dataclass
class MultiKrum(Krum):
    """Averages the `keep` best, by default K − f."""

    keep: Count | None = None
    """How many are averaged. Unset, K − f."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if self.keep is not None and self.keep > setup.participants:
            raise InputError(f"defense.keep is {self.keep}, but a round has only {setup.participants} clients.")

    def _kept(self, honest: int) -> int:
        return self.keep or honest
