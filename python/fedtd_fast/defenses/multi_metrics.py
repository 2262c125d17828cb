"""Multi-metrics (Huang et al., ICCV 2023), as its authors' code has it: three sums of distances to peers, whitened."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, identifiers, metrics
from fedtd_fast.defenses.parts.limits import CountingDefense, Variant, count_of


@dataclass
class MultiMetrics(CountingDefense):
    """The original averages the best share `keep` by size.

    The study averages the best K − f equally, and leaves running statistics out of its distances.
    """

    feature_names = ("cosine distances", "L1 distances")

    variant: Variant = "original"
    """`original` averages the best share `keep` by size. `study` averages the best K − f equally, and leaves BatchNorm
    statistics out of its distances."""
    keep: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The share that `original` keeps."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if self.variant == "study":
            self.require_participants("Multi-metrics", 1, 1)

    def aggregate(self, round: Round) -> Verdict:
        measured = metrics.without_statistics(round, self.setup.layout) if self.variant == "study" else round
        sums, present = amplifiers.peer_sums(metrics.models(measured)), len(round.updates)
        scores = amplifiers.whitened_lengths(sums)
        if self.variant == "study":
            return combiners.mean(round, identifiers.keep_lowest(scores, present - self.tolerated(present)), sums)
        accepted = identifiers.keep_lowest(scores, max(1, count_of(present, self.keep)))
        return combiners.size_weighted_mean(round, accepted, sums)
