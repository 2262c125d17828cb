"""FLAME (Nguyen et al., USENIX Security 2022): the models' majority cluster, clipped to the median norm, plus noise."""

from dataclasses import dataclass

from torch import Tensor

from fedtd_fast.defenses.base import Defense, Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, identifiers, metrics, numerics
from fedtd_fast.defenses.parts.limits import Variant, require_pairwise
from fedtd_fast.settings import NonNegative


@dataclass
class FLAME(Defense):
    """`noise` is λ, the noise's deviation as a share of the clipping bound.

    The study takes the rows of cosine distances as Euclidean points, and measures norms without running statistics.
    """

    variant: Variant = "original"
    noise: NonNegative = 0.001

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        require_pairwise(setup, "FLAME", matrices=3 if self.variant == "study" else 2)

    def aggregate(self, round: Round) -> Verdict:
        distances = amplifiers.peer_distances(metrics.models(round))
        features = numerics.principal_components(distances)
        if self.variant == "study":
            distances = amplifiers.distances_between_rows(distances)
        accepted, norms = identifiers.majority_cluster(distances), self._norms(round)
        bound = numerics.median(norms)
        weights = combiners.shares(accepted) * combiners.clip_factors(norms, bound)
        verdict = combiners.weighted_sum(round, weights, accepted, features)
        return combiners.with_noise(verdict, self.noise * bound, self.setup.seed, round)

    def _norms(self, round: Round) -> Tensor:
        norms, layout = round.updates.norms(), self.setup.layout
        if self.variant == "original" or not layout.entries[-1].is_statistic:
            return norms
        statistics = round.updates.columns(layout.without_statistics().size, layout.size)
        return (norms.square() - numerics.row_sums(statistics.double().square())).clamp(min=0).sqrt()
