"""What attackers know in a round, and what they make of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast.ops import ragged
from fedtd_fast.updates import Updates, collect

Level = Literal["own", "rule", "updates"]
Reports = dict[str, Tensor]


class Reads(Flag):
    """What an attack asks for beyond its own updates. The engine makes nothing else.

    `STAND_INS` are for use before the attackers train. `RULE` brings the references too.
    """

    NOTHING = 0
    STAND_INS = auto()
    REFERENCES = auto()
    RULE = auto()


@dataclass(frozen=True)
class Crafted:
    """What the round's attackers send. `rows(some)` gives the dense updates of a run of them, or one row for all of the
    run, and without it they keep their own. Either is multiplied by `factors`, which has one for each attacker."""

    rows: Callable[[slice], Tensor] | None = None
    factors: Tensor | None = None
    reports: Reports | None = None

    @classmethod
    def by_all(cls, vector: Tensor) -> "Crafted":
        return cls(lambda some: vector)

    def applied_to(self, updates: Updates, places: Tensor) -> Updates:
        """The attackers lie at the ascending `places`. Rows that would not fit the memory budget go to disk."""
        count, width = updates.shape
        if self.rows is not None:
            mine = torch.zeros(count, dtype=torch.bool).index_fill_(0, places.cpu(), True)
            before, source, rows = ragged.ptr_of(mine), updates, self.rows

            def rewritten(run: slice) -> Updates:
                some = slice(int(before[run.start]), int(before[run.stop]))
                part = source if run == slice(0, count) else source.run(run)
                if some.start == some.stop:
                    return part
                return part.replaced(places[some] - run.start, rows(some).expand(some.stop - some.start, width))

            updates = collect(rewritten, source.row_bytes().masked_fill(mine, 4 * width))
        if self.factors is None:
            return updates
        return updates.scaled(torch.ones(count, device=places.device).index_copy_(0, places, self.factors.float()))


@dataclass(frozen=True)
class Prospect:
    """What a rule would make of a round: its `step` from the model, and whether it gives any attacker a say."""

    step: Tensor
    accepts: bool


@dataclass(frozen=True)
class Knowledge:
    """`own` and `reports` come from the round's attackers, who are some of its `participants`.

    The `references` are the honest updates at the level `updates`, and otherwise stand-ins that the attackers train on
    their clean data. `trial` runs a copy of the defense, or at the level `own` of a guessed rule, on the references and
    crafted updates. `bound` is the defense's setting of that name, from the level `rule` up.
    """

    round: int
    participants: int
    own: Updates
    reports: Reports = field(default_factory=dict)
    references: Updates | None = None
    reference_reports: Reports = field(default_factory=dict)
    trial: Callable[[Crafted], Prospect] | None = None
    bound: float | None = None

    @property
    def honest(self) -> Updates:
        """The references, for an attack that has asked for them."""
        assert self.references is not None
        return self.references

    def outcome(self, crafted: Crafted) -> Prospect:
        assert self.trial is not None
        return self.trial(crafted)


def padded_like(values: Tensor, like: Tensor) -> Tensor:
    """A report with one value per node is as long as the largest graph among those who sent it."""
    return values if values.dim() < 2 else torch.nn.functional.pad(values, (0, like.shape[-1] - values.shape[-1]))
