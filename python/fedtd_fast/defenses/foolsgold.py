"""FoolsGold (Fung et al., RAID 2020): distrust clients whose summed output-layer updates are alike.

The weights are normalised in both variants. The authors add up single gradients, which whole updates would overshoot.
"""

from dataclasses import dataclass

import torch

from fedtd_fast import memory
from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, metrics, numerics
from fedtd_fast.defenses.parts.limits import Variant
from fedtd_fast.defenses.parts.vectors import Vectors

EPSILON = 1e-5


@dataclass
class FoolsGold(Defense):
    """The study leaves out the layer's bias, and the ε that the authors add in pardoning and in the logit."""

    needs = Needs.HISTORY
    feature_names = ("likeness",)

    variant: Variant = "original"
    """`original` looks at the layer's weights and bias, with the authors' ε. `study` has no bias and no ε."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.result_warnings = metrics.last_layer_warnings(setup)
        width = sum(entry.stop - entry.start for entry in metrics.head(setup.layout, bias=self.variant == "original"))
        memory.require(4 * width * (setup.clients + 2 * setup.participants), "FoolsGold's history of every client")
        self.state["history"] = torch.zeros(setup.clients, width, device=setup.device)

    def aggregate(self, round: Round) -> Verdict:
        original, history = self.variant == "original", self.state["history"]
        changes = metrics.last_layer(round, self.setup.layout, bias=original).updates
        # A sum that overflows must not turn every later round into NaN.
        history[round.clients] = (history[round.clients] + changes.columns(0, changes.shape[1])).nan_to_num()
        vectors, epsilon = Vectors.of(history[round.clients]), EPSILON * original
        nearest = amplifiers.nearest_peer(vectors) + epsilon
        likeness = torch.empty_like(nearest)
        for rows in vectors.blocks():
            pardon = torch.where(nearest[rows, None] < nearest, nearest[rows, None] / nearest, 1)
            likeness[rows] = (vectors.peer_cosines(rows) * pardon).amax(1)
        trust = (1 - likeness).clamp(0, 1)
        weights = numerics.logit_weights(numerics.ratio(trust, trust.max()), epsilon)
        return combiners.weighted_mean(round, weights, likeness)
