"""Finds, for each group of runs, the groups that differ from it only as a control should."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.report.grid import Grid, Group, grouped
from fedtd_fast.studies.cells import canonical


@dataclass(frozen=True)
class Control:
    """`changes` names the options, with their settings, in which a run and its control may differ."""

    name: str
    title: str
    meaning: str
    changes: tuple[str, ...]
    is_one: Callable[[Group], bool]

    def partners(self, grid: Grid) -> dict[Group, Group]:
        """Where several qualify, the partner is the one that differs in the fewest options."""
        controls = grouped(filter(self.is_one, grid.groups), self._unchanged)
        partners = {}
        for group in (group for group in grid.groups if not self.is_one(group)):
            # An idle attack is still scored on its own trigger, so it is no control for another attack.
            attacks = (group.options.get("attack"), "none")
            found = (at for at in controls.get(self._unchanged(group), []) if at.options.get("attack") in attacks)
            if partner := min(found, key=functools.partial(_distance, group), default=None):
                partners[group] = partner
        return partners

    def _unchanged(self, group: Group) -> str:
        kept = {name: value for name, value in group.options.items() if name.split(".")[0] not in self.changes}
        return canonical(kept)


UNDEFENDED = Control(
    "no_defense",
    "no defense",
    "the same run under FedAvg",
    ("defense",),
    lambda group: group.defense == NO_DEFENSE,
)
CONTROLS = (
    UNDEFENDED,
    Control(
        "oracle",
        "the oracle",
        "the same run with the true attackers left out",
        ("defense",),
        lambda group: group.defense == ORACLE,
    ),
    Control(
        "no_attack",
        "no attack",
        "the same run, with the same defense, when nobody attacks",
        ("attack", "malicious"),
        lambda group: not group.attacked,
    ),
)


def _distance(group: Group, control: Group) -> int:
    return sum(group.options.get(name) != control.options.get(name) for name in group.options | control.options)
