"""A craft that tries candidates on a copy of the defense, and sends the one that carries the most poison through it."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.attacks.crafts.craft import TowardsPoison
from fedtd_fast.attacks.crafts.formulas import mean_of
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Reads, Reports

HALVINGS = 7
# A candidate must beat the others by this share of the poison. Below that, rounding would decide.
MARGIN = 1e-4


@dataclass
class Tailored(TowardsPoison):
    """With μ the references' mean and p the poison, a candidate is μ + λ·p, for λ = `strength` and its halves. Its gain
    is ⟨step − μ, p⟩ / ‖p‖², where the step is the rule's.

    The attackers may all send it, or each add its own difference from their mean, which sums to zero. They may also
    send the references' reports.
    """

    strength: float

    @property
    def reads(self) -> Reads:
        return super().reads | Reads.RULE

    def crafted(self, known: Knowledge) -> Crafted:
        mean, shared = mean_of(known.honest), mean_of(known.own)
        poison = self.poison(shared, mean)
        if not 0 < (size := float(poison.double().square().sum())) < math.inf:
            return Crafted()

        def candidate(strength: float, apart: bool, reports: Reports | None) -> Crafted:
            vector = mean + strength * poison

            def rows(some: slice) -> Tensor:
                return known.own.run(some).columns(0, len(mean)) + (vector - shared) if apart else vector

            return Crafted(rows, reports=reports)

        borrowed = [_borrowed_reports(known)] if known.reference_reports else []
        best, highest = Crafted(), -math.inf
        for apart, reports in itertools.product([False, True][: len(known.own)], [None, *borrowed]):
            for strength in (self.strength / 2**halved for halved in range(HALVINGS + 1)):
                # A rule passes on at most the whole candidate, so no weaker one can win.
                if strength <= highest:
                    break
                step = known.outcome(crafted := candidate(strength, apart, reports)).step
                if (gain := float(((step - mean) * poison).double().sum()) / size) > highest + MARGIN:
                    best, highest = crafted, gain
        return best


def _borrowed_reports(known: Knowledge) -> Reports:
    picks = torch.arange(len(known.own), device=known.own.device) % len(known.honest)
    return {name: values[picks] for name, values in known.reference_reports.items()}
