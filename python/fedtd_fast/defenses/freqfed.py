"""FreqFed (Fereidooni et al., NDSS 2024): average the majority cluster of the models' low DCT frequencies."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, identifiers, metrics, pairwise
from fedtd_fast.defenses.parts.limits import Variant


@dataclass
class FreqFed(Defense):
    """The original clusters by cosine distance. The study takes the rows of those distances as Euclidean points."""

    feature_names = ("component 1", "component 2")

    variant: Variant = "original"
    """`original` clusters by cosine distance. `study` clusters the rows of that matrix as Euclidean points."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        pairwise.require_room(setup.participants, "FreqFed", matrices=2 if self.variant == "study" else 1)

    def aggregate(self, round: Round) -> Verdict:
        vectors = metrics.low_frequencies(round)
        distances = vectors.pairwise(vectors.cosine_distances)
        features = distances.principal_components()
        if self.variant == "study":
            distances = distances.distances_between_rows()
        return combiners.mean(round, identifiers.majority_cluster(distances), features)
