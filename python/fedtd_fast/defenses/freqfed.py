"""FreqFed (Fereidooni et al., NDSS 2024): average the majority cluster of the models' low DCT frequencies."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense, Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, identifiers, metrics, numerics
from fedtd_fast.defenses.parts.limits import Variant, require_pairwise


@dataclass
class FreqFed(Defense):
    """The original clusters by cosine distance. The study takes the rows of those distances as Euclidean points."""

    variant: Variant = "original"

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        require_pairwise(setup, "FreqFed", matrices=3 if self.variant == "study" else 2)

    def aggregate(self, round: Round) -> Verdict:
        distances = amplifiers.peer_distances(metrics.low_frequencies(round))
        features = numerics.principal_components(distances)
        if self.variant == "study":
            distances = amplifiers.distances_between_rows(distances)
        return combiners.mean(round, identifiers.majority_cluster(distances), features)
