"""FLAME (Nguyen et al., USENIX Security 2022): the models' majority cluster, clipped to the median norm, plus noise."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, identifiers, metrics, numerics, pairwise
from fedtd_fast.defenses.parts.limits import Variant
from fedtd_fast.settings import NonNegative


@dataclass
class FLAME(Defense):
    """`noise` is λ, the noise's deviation as a share of the clipping bound.

    The study takes the rows of cosine distances as Euclidean points, and measures norms without running statistics.
    """

    feature_names = ("component 1", "component 2")

    variant: Variant = "original"
    """`original` clusters by cosine distance. `study` clusters the rows of that matrix as Euclidean points, and leaves
    BatchNorm statistics out of its norms."""
    noise: NonNegative = 0.001
    """The noise's deviation, as a share of the clipping bound."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        pairwise.require_room(setup.participants, "FLAME", matrices=2 if self.variant == "study" else 1)

    def aggregate(self, round: Round) -> Verdict:
        vectors = metrics.models(round)
        distances = vectors.pairwise(vectors.cosine_distances)
        features, measured = distances.principal_components(), round
        if self.variant == "study":
            distances = distances.distances_between_rows()
            measured = metrics.without_statistics(round, self.setup.layout)
        accepted, norms = identifiers.majority_cluster(distances), measured.updates.norms()
        bound = numerics.median(norms)
        weights = combiners.shares(accepted) * combiners.clip_factors(norms, bound)
        verdict = combiners.weighted_sum(round, weights, accepted, features)
        return combiners.with_noise(verdict, self.noise * bound, self.setup.seed, round)
