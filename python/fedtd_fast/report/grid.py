"""A *cell* is one run. A *group* is the cells that differ in nothing but their seed, and only those are ever averaged.

A group lies in one row, its *method*, which is usually a defense, and in one *scenario*: its place on the other axes.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fedtd_fast.errors import InputError
from fedtd_fast.evaluation import verdicts
from fedtd_fast.evaluation.controls import Control
from fedtd_fast.report import estimates, labels
from fedtd_fast.report.estimates import Estimate, Metric
from fedtd_fast.settings import canonical
from fedtd_fast.studies.places import Places
from fedtd_fast.studies.results import SavedCell, SavedStudy, attacker_count, success_reading
from fedtd_fast.studies.store import Record

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
NO_SETTING = "default"


@dataclass(eq=False)
class SeedGroup:
    """`runs` holds the finished cells by seed. `options` leaves out the seed and whatever a search chose."""

    axes: dict[str, Any]
    options: dict[str, Any]
    places: Places
    runs: dict[int, SavedCell] = field(default_factory=dict)
    method: str = ""
    scenario: tuple[str, ...] = ()

    @property
    def first(self) -> SavedCell:
        return self.runs[min(self.runs)]

    @property
    def result(self) -> Record:
        return self.first.result or {}

    @property
    def config(self) -> Record:
        """Every option and setting, as the run resolved them."""
        return dict(self.result["config"] | self.result["config"]["set"])

    @property
    def defense(self) -> str:
        return str(self.options.get("defense"))

    @property
    def attacked(self) -> bool:
        return bool(self.values(estimates.ATTACKER_SHARE))

    @functools.cached_property
    def findings(self) -> verdicts.Findings:
        return verdicts.judge([cell.with_controls for cell in self.runs.values()])

    @functools.cached_property
    def counts(self) -> Record:
        """The attackers and what they know, and the fewest victims that a seed had."""
        victims = min(self.values(estimates.VICTIMS).values(), default=None)
        return {"attackers": attacker_count(self.result), "knowledge": self.result.get("knowledge"), "victims": victims}

    def values(self, metric: Metric) -> dict[int, float]:
        found = {seed: metric.value(cell.result or {}) for seed, cell in self.runs.items()}
        return {seed: value for seed, value in found.items() if value is not None}

    def mean(self, metric: Metric) -> Estimate | None:
        return estimates.estimate(self.values(metric).values())

    def level(self, axis: str) -> str:
        if axis not in self.axes:
            return labels.ABSENT
        return labels.level(axis, self.axes[axis]) + self.places.aside(axis, self.axes[axis])


class Grid:
    """`groups` are those with a finished run. `methods` names every row, finished or not.

    `scores` are the metrics that tables show: those `chosen` by the user, or else the usual ones for these data.
    """

    def __init__(self, study: SavedStudy, chosen: Sequence[Metric] = ()) -> None:
        self.study, self.chosen = study, list(chosen)
        self.places = Places.of(study.cells)
        planned = _groups(study, self.places)
        self.axes = [axis for axis in study.axes if axis != "seed"]
        varying = [axis for axis in self.axes if len({group.level(axis) for group in planned}) > 1]
        self.method_axes = _method_axes(varying, planned)
        self.scenario_axes = [axis for axis in varying if axis not in self.method_axes]
        self._place(planned)
        self.methods = list(dict.fromkeys(group.method for group in planned))
        self.groups = [group for group in planned if group.runs]
        self.on_graphs = any(group.result["kind"] in ("graph", "whole-graph", "links") for group in self.groups)
        # Every result has an accuracy, so that serves a study of several tasks.
        main_scores = estimates.named(verdicts.main_score(group.result) for group in self.groups)
        self.main_score = main_scores[0] if len(main_scores) == 1 else estimates.ACCURACY
        self.reading = success_reading([group.result for group in self.groups])
        datasets = grouped(self.groups, lambda group: group.config["dataset"]).values()
        self.uneven = bool(datasets) and all(
            verdicts.uneven(cell.result or {} for group in groups for cell in group.runs.values())
            and all(group.values(estimates.BALANCED_ACCURACY) for group in groups)
            for groups in datasets
        )
        self.combined = estimates.CLASS_BALANCED if self.uneven else estimates.BALANCED
        picked = [metric for metric in chosen if metric != estimates.CLASS_RECALL]
        usual = self.measured(self._usual_scores())
        # A report on backdoors always has attack success.
        self.scores = list(dict.fromkeys(picked + self.measured([estimates.ATTACK_SUCCESS]))) if picked else usual
        if not self.measured(self.scores):
            self.scores = list(dict.fromkeys(picked + usual))
        # What orders the rows.
        self.lead = next(iter(self.measured(picked) or self.measured(self.scores)[-1:]), self.main_score)

    def _usual_scores(self) -> list[Metric]:
        learning = [self.main_score, *[estimates.BALANCED_ACCURACY] * self.uneven]
        of_graphs = [*[estimates.FOOLED] * self.uneven, self.combined]
        return [*learning, estimates.ATTACK_SUCCESS, *of_graphs * self.on_graphs]

    @property
    def drawn(self) -> list[Metric]:
        """The metrics that get figures of their own: those chosen, or else one for the model and one for the attack."""
        if self.measured(metric for metric in self.scores if metric in self.chosen):
            return self.measured(self.scores)
        fooled = estimates.FOOLED if self.uneven and self.on_graphs else estimates.ATTACK_SUCCESS
        return self.measured([estimates.BALANCED_ACCURACY if self.uneven else self.main_score, fooled])

    @property
    def method_title(self) -> str:
        return labels.plain(self.method_axes[0]) if self.method_axes else "defense"

    def measured(self, metrics: Iterable[Metric]) -> list[Metric]:
        return [metric for metric in metrics if any(group.values(metric) for group in self.groups)]

    def scenarios(self, groups: Iterable[SeedGroup]) -> dict[tuple[str, ...], list[SeedGroup]]:
        """Datasets vary fastest, as in the tables. Those under attack come first, as a figure may show only a few."""
        rows = grouped(groups, lambda group: self.beside(group, "dataset"))
        found = grouped(itertools.chain(*rows.values()), lambda group: group.scenario)
        return dict(sorted(found.items(), key=lambda item: not any(group.attacked for group in item[1])))

    def rows_of(self, groups: Iterable[SeedGroup]) -> list[str]:
        present = {group.method for group in groups}
        return [method for method in self.methods if method in present]

    def partners(self, control: Control) -> dict[SeedGroup, SeedGroup]:
        """The control of each group that has one."""
        return control.partners({group: (group.options, group.result) for group in self.groups})

    def by_scenario(self) -> list[SeedGroup]:
        return [*itertools.chain(*self.scenarios(self.groups).values())]

    def beside(self, group: SeedGroup, axis: str | None) -> tuple[str, ...]:
        """The group's scenario without one axis."""
        return tuple(group.level(other) for other in self.scenario_axes if other != axis)

    def axis_of(self, option: str) -> str | None:
        """The axis that sets an option to several values, whatever the axis is called."""
        candidates = sorted([*self.scenario_axes, *self.method_axes], key=lambda axis: axis != option)
        return next((axis for axis in candidates if _decides(axis, option, self.groups)), None)

    def columns(self, axes: dict[str, Any], reserved: Sequence[str] = ()) -> Record:
        """The leading columns of a row of a CSV file. An axis may have any name, so ours are kept clear."""
        taken = {
            "metric",
            "n",
            "mean",
            "ci95_low",
            "ci95_high",
            "verdict",
            "attackers",
            "knowledge",
            "victims",
            *reserved,
        }
        return {f"{axis}_label" if axis in taken else axis: axes.get(axis) for axis in self.axes}

    def row(self, group: SeedGroup, values: Record, reserved: Sequence[str] = ()) -> Record:
        """A row of a CSV file, which never goes without its verdict, or the counts that it rests on."""
        return self.columns(group.axes, reserved) | values | group.counts | {"verdict": str(group.findings)}

    def details(self, cell: SavedCell) -> Record | None:
        """None if the history was deleted to save space, which leaves the tables whole."""
        try:
            return self.study.details(cell)
        except InputError:
            return None

    def _place(self, groups: list[SeedGroup]) -> None:
        seen = Counter[tuple[str, tuple[str, ...]]]()
        for group in groups:
            named = labels.joined(map(group.level, self.method_axes))
            defense = labels.level("defense", group.axes.get("defense", group.defense))
            group.method = named or (NO_SETTING if self.method_axes else defense)
            group.scenario = self.beside(group, None)
            # A study may give two different levels one label.
            seen[place := (group.method, group.scenario)] += 1
            if seen[place] > 1:
                group.method += f" (no. {seen[place]})"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups are of a few seeds each, and on those pandas is three to ten times slower, before its import."""
    found: dict[Key, list[Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def _groups(study: SavedStudy, places: Places) -> list[SeedGroup]:
    searched = {canonical(entry["axes"]): entry["chosen"] or {} for entry in study.search}
    groups: dict[str, SeedGroup] = {}
    for cell in study.cells:
        axes = {axis: value for axis, value in cell.axes.items() if axis != "seed"}
        options = {name: value for name, value in cell.options.items() if name != "seed"}
        asked = {name: value for name, value in options.items() if name not in searched.get(canonical(axes), {})}
        group = groups.setdefault(canonical([axes, options]), SeedGroup(axes, asked, places))
        if cell.result:
            group.runs[cell.result["config"]["seed"]] = cell
    return list(groups.values())


def _method_axes(varying: list[str], groups: list[SeedGroup]) -> list[str]:
    """The axes of the defense and its settings. Without any, the rows are the last axis that is not the dataset."""
    labelled = [axis for axis in varying if "." not in axis and _decides(axis, "defense", groups)]
    choosing = ["defense"] if "defense" in varying else labelled[-1:]
    if axes := choosing + [axis for axis in varying if axis.startswith("defense.") and axis not in choosing]:
        return axes
    return [axis for axis in varying if axis != "dataset"][-1:]


def _decides(axis: str, option: str, groups: list[SeedGroup]) -> bool:
    pairs = {(group.level(axis), canonical(group.options.get(option))) for group in groups}
    return len(dict(pairs)) == len(pairs) and len({value for _, value in pairs}) > 1
