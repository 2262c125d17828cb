"""FL-Defender (Jebreel and Domingo-Ferrer, KBS 2023): trust clients whose output-layer similarities are typical."""

from dataclasses import dataclass

import torch

from fedtd_fast.defenses.base import Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, identifiers, metrics, pairwise
from fedtd_fast.defenses.parts.limits import CountingDefense, Variant


@dataclass
class FLDefender(CountingDefense):
    """The original weighs by summed scores above their first quartile. The study averages the round's best K − f."""

    needs = Needs.ATTACKER_COUNT | Needs.HISTORY
    feature_names = ("component 1", "component 2")

    variant: Variant = "original"
    """`original` weighs by trust summed over rounds. `study` averages the round's best K − f, from cosine distances."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        pairwise.require_room(setup.participants, "FL-Defender")
        metrics.require_last_layer(setup)
        self.result_warnings = metrics.last_layer_warnings(setup)
        if self.variant == "study":
            self.require_participants("FL-Defender", 1, 1)
        else:
            self.state["trust"] = torch.zeros(setup.clients, dtype=torch.float64, device=setup.device)

    def aggregate(self, round: Round) -> Verdict:
        vectors, present = metrics.last_layer(round, self.setup.layout), len(round.updates)
        if self.variant == "study":
            scores, points = amplifiers.median_reference(vectors.pairwise(vectors.cosine_distances))
            return combiners.mean(round, identifiers.keep_lowest(scores, present - self.tolerated(present)), points)
        scores, points = amplifiers.median_reference(vectors.pairwise(vectors.peer_cosines))
        trust = self.state["trust"].index_add_(0, round.clients, -scores)
        excess = trust - trust.quantile(0.25)
        # If nobody stands above the quartile, the formula is 0/0 and all who reach it are equally good.
        weights = excess.clamp(min=0) if excess.max() > 0 else excess == 0
        return combiners.weighted_mean(round, weights[round.clients], points)
