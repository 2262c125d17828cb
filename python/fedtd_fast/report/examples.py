"""Figures of single clients cannot be averaged over seeds. They show a few runs, each of its group's first seed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fedtd_fast.report import doubts, labels
from fedtd_fast.report.grid import Grid, SeedGroup
from fedtd_fast.report.plotting import MAX_PANELS
from fedtd_fast.studies.store import Record


@dataclass(frozen=True)
class Example:
    group: SeedGroup
    details: Record

    @property
    def failure(self) -> list[str]:
        return [*filter(None, [doubts.failure(self.group.findings)])]

    def participants(self, record: Record) -> np.ndarray:
        return np.arange(self.group.config["clients"]) if record["clients"] is None else np.array(record["clients"])

    def attacks(self, clients: np.ndarray) -> np.ndarray:
        return np.isin(clients, self.details["attackers"]) & self.group.attacked


@dataclass(frozen=True)
class Examples:
    """`said` tells which runs these are, and `titles` has a heading for each."""

    runs: list[Example]
    titles: list[str]
    said: str

    @property
    def methods(self) -> int:
        return len({run.group.method for run in self.runs})


def examples(grid: Grid, groups: Iterable[SeedGroup], usable: Callable[[Record], object]) -> Examples:
    """Whole scenarios, from the first, for as long as they fit in one figure. Those under attack, if any are."""
    groups = list(groups)
    groups = [group for group in groups if group.attacked] or groups
    runs: list[Example] = []
    more = False
    for members in grid.scenarios(groups).values():
        loaded = ((group, grid.details(group.first)) for group in members)
        found = [Example(group, details) for group, details in loaded if details and usable(details)]
        if more := len(runs) + len(found) > MAX_PANELS:
            runs = runs or found[:MAX_PANELS]
            break
        runs += found
    places = {labels.joined(run.group.scenario) for run in runs}
    methods = {run.group.method for run in runs}
    titles = [
        "\n".join(
            [run.group.method] * (len(methods) > 1 or len(places) == 1)
            + [labels.joined(run.group.scenario)] * (len(places) > 1)
        )
        for run in runs
    ]
    shared = [*(places if len(places) == 1 else ()), seeds_of(runs)]
    return Examples(runs, titles, f"{labels.joined(shared)}.{' Choose other runs with --where.' if more else ''}")


def seeds_of(runs: list[Example]) -> str:
    seeds = {min(run.group.runs) for run in runs}
    return f"seed {seeds.pop()}" if len(seeds) == 1 else "each of its lowest finished seed"


def spread_over(count: int, limit: int) -> np.ndarray:
    """At most `limit` evenly spaced indices."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)
