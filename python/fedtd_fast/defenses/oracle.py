"""A control, not a defense: it is told who attacks, and averages the rest."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense, Needs, Round, Verdict


@dataclass
class Oracle(Defense):
    needs = Needs.TRUE_ATTACKERS

    def under_secure_aggregation(self) -> None:
        """It could leave the attackers out of the round, and needs no single update for that."""

    def aggregate(self, round: Round) -> Verdict:
        assert self.setup.true_attackers is not None
        honest = ~self.setup.true_attackers[round.clients]
        weights = honest / honest.sum().clamp(min=1)
        return Verdict(round.model + round.updates.weighted_sum(weights), weights, honest)
