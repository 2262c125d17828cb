"""Centered clipping (Karimireddy et al., ICML 2021): updates are clipped to a ball around the last round's step."""

from dataclasses import dataclass

import torch

from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.settings import Count, Positive


@dataclass
class CenteredClipping(Defense):
    """The paper fixes `radius`. No number suits every model, so the default follows the round's distances."""

    needs = Needs.HISTORY
    # So it may stand behind bucketing.
    history_is_by_client = False
    feature_names = ("distance",)

    radius: Positive | None = None
    """τ, the ball's radius. Unset, the updates' median distance from its centre."""
    iterations: Count = 1
    """L, how often in a round the centre moves to the mean of the clipped updates."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.state["step"] = torch.zeros(setup.layout.size, device=setup.device)

    def aggregate(self, round: Round) -> Verdict:
        updates, centre = round.updates, self.state["step"]
        weights = torch.zeros_like(norms := updates.norms())
        for _ in range(self.iterations):
            distances = numerics.distances_to(centre, updates, norms)
            moved = combiners.clip_factors(distances, self.radius or numerics.median(distances)) / len(updates)
            kept = 1 - numerics.row_sums(moved).clamp(max=1)
            centre, weights = kept.float() * centre + updates.weighted_sum(moved), kept * weights + moved
        self.state["step"] = centre.nan_to_num()
        return Verdict(round.model + centre, weights, features=distances[:, None])
