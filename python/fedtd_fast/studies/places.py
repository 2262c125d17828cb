"""Says which of a study's cells are meant, by their places on its axes."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedtd_fast.config import Config, share_of
from fedtd_fast.studies.results import SavedCell

MAX_NAMED = 6


class Places:
    """`planned` holds each cell's axes and options."""

    def __init__(self, planned: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> None:
        shares: dict[str, dict[str, set[float]]] = {}
        counts: dict[tuple[str, str], set[int]] = {}
        for axes, options in (cell for cell in planned if cell[1].get("attack") != "none"):
            share, clients = (options.get(name, getattr(Config, name)) for name in ("malicious", "clients"))
            for axis, value in axes.items():
                shares.setdefault(axis, {}).setdefault(str(value), set()).add(share)
                counts.setdefault((axis, str(value)), set()).add(share_of(clients, share))
        of_shares = {"malicious"} | {
            axis
            for axis, levels in shares.items()
            if all(len(found) == 1 for found in levels.values()) and len(set().union(*levels.values())) > 1
        }
        self._attackers = {level: attackers(found) for level, found in counts.items() if level[0] in of_shares}

    @classmethod
    def of(cls, cells: Sequence[SavedCell]) -> "Places":
        return cls([(cell.axes, cell.options) for cell in cells])

    def aside(self, axis: str, value: Any) -> str:
        """What follows a value that sets the attackers' share, since several shares can mean one number."""
        return f" ({found})" if (found := self._attackers.get((axis, str(value)))) else ""

    def name(self, axes: Mapping[str, Any]) -> str:
        return ", ".join(f"{axis}={value}{self.aside(axis, value)}" for axis, value in axes.items())

    def describe(self, chosen: Sequence[SavedCell], among: Sequence[SavedCell]) -> str:
        """As few words as pick `chosen` from `among`. For all of them, none."""
        axes = dict.fromkeys(axis for cell in among for axis in cell.axes)
        levels = {axis: dict.fromkeys(_level(cell, axis) for cell in chosen) for axis in axes}

        def matched(needed: list[str]) -> int:
            return sum(all(_level(cell, axis) in levels[axis] for axis in needed) for cell in among)

        if matched(needed := list(axes)) != len(chosen):
            return self._listed(chosen, among)
        for axis in axes:
            if matched(fewer := [other for other in needed if other != axis]) == len(chosen):
                needed = fewer
        named = {axis: " or ".join(level + self.aside(axis, level) for level in levels[axis]) for axis in needed}
        if "seed" in named:
            named["seed"] = _some_seeds([*levels["seed"]], len({_level(cell, "seed") for cell in among}))
        return ", ".join(f"{axis}={text}" for axis, text in named.items())

    def _listed(self, chosen: Sequence[SavedCell], among: Sequence[SavedCell]) -> str:
        seeds, all_seeds = self._seeds(chosen), self._seeds(among)
        names = []
        for place, own in list(seeds.items())[:MAX_NAMED]:
            some = f"seed={_some_seeds(own, len(all_seeds[place]))}"
            names.append(", ".join(filter(None, (place, some * (own != all_seeds[place])))))
        return "; ".join(names) + "; and others, which results.csv has" * (len(seeds) > MAX_NAMED)

    def _seeds(self, cells: Sequence[SavedCell]) -> dict[str, list[str]]:
        seeds: dict[str, list[str]] = {}
        for cell in cells:
            place = self.name({axis: value for axis, value in cell.axes.items() if axis != "seed"})
            seeds.setdefault(place, []).append(_level(cell, "seed"))
        return seeds


def attackers(counts: set[int]) -> str:
    low, high = min(counts), max(counts)
    span = f"{low:,}" if low == high else f"{low:,} {'or' if len(counts) == 2 else 'to'} {high:,}"
    return f"{span} attacker{'s' * (counts != {1})}"


def _some_seeds(seeds: list[str], total: int) -> str:
    return f"{' or '.join(seeds)} ({len(seeds)} of {total} seeds)"


def _level(cell: SavedCell, axis: str) -> str:
    return str(cell.axes.get(axis, "unset"))
