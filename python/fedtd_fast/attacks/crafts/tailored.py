"""A craft that tries candidates on a copy of the defense, and sends the one that carries the most poison through it."""

import itertools
import math

import torch
from torch import Tensor

from fedtd_fast.attacks.crafts.craft import Craft
from fedtd_fast.attacks.crafts.formulas import mean_of
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Reads, Reports

STRENGTHS = tuple(2.0**power for power in range(-6, 4))
# A candidate gets through if it beats the others by this share of the poison. Below that, rounding would decide.
MARGIN = 1e-4


class Tailored(Craft):
    """With μ the references' mean and c the attackers', a candidate is μ + λ·(c − μ), and scores ⟨step − μ, c − μ⟩.

    The attackers may all send it, or each add its own difference from c, which sums to zero. They may also send the
    references' reports. These variants are tried from the best λ so far upwards, for as long as they gain.
    """

    @property
    def reads(self) -> Reads:
        return Reads.RULE

    def crafted(self, known: Knowledge) -> Crafted:
        mean, shared = mean_of(known.honest), mean_of(known.own)
        poison = (shared - mean).double()
        if not 0 < (size := float(poison @ poison)) < math.inf:
            return Crafted()

        def candidate(strength: float, apart: bool, reports: Reports | None) -> Crafted:
            vector = mean.lerp(shared, strength)

            def rows(some: slice) -> Tensor:
                return known.own.run(some).columns(0, len(mean)) + (vector - shared) if apart else vector

            return Crafted(rows, reports=reports)

        def gain(crafted: Crafted) -> float:
            return float(((known.outcome(crafted).step - mean).double() @ poison).nan_to_num(-math.inf)) / size

        # Where nothing gets through, the first stands: the shared mean, or as near to it as the rule's answer allows.
        best, highest, lowest, reached = candidate(1, False, None), -math.inf, math.inf, 1.0
        for strength in sorted(STRENGTHS, key=lambda strength: abs(math.log(strength))):
            lowest = min(lowest, value := gain(crafted := candidate(strength, False, None)))
            if value > highest + MARGIN:
                best, highest, reached = crafted, value, strength
        shut_out = highest <= lowest + MARGIN
        borrowed = [_borrowed_reports(known)] if known.reference_reports else []
        variants = itertools.product([False, True][: len(known.own)], [None, *borrowed])
        for apart, reports in itertools.islice(variants, 1, None):
            for strength in [strength for strength in STRENGTHS if shut_out or strength >= reached]:
                if (value := gain(crafted := candidate(strength, apart, reports))) > highest + MARGIN:
                    best, highest = crafted, value
                elif not shut_out and strength > reached:
                    break
        return best


def _borrowed_reports(known: Knowledge) -> Reports:
    picks = torch.arange(len(known.own), device=known.own.device) % len(known.honest)
    return {name: values[picks] for name, values in known.reference_reports.items()}
