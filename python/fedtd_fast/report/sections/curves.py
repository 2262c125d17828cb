"""Scores by round."""

import math
from typing import Any

from fedtd_fast.report import doubts, labels, plotting
from fedtd_fast.report.document import Figure, Section
from fedtd_fast.report.estimates import DETECTION, SCORES, Estimate, Metric, estimate
from fedtd_fast.report.grid import Grid, SeedGroup

Curve = dict[int, Estimate]
# More bands than this hide one another.
MAX_BANDS = 4


def curves(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("curves", "Training curves", "Means over seeds, in the rounds that were evaluated.")
    metrics = [metric for metric in SCORES if metric in grid.scores or metric not in DETECTION]
    found = {group: _curves(grid, group, metrics) for group in grid.groups}
    for metric in (metric for metric in grid.scores if metric in (*grid.drawn, grid.lead)):
        if drawn := {group: of[metric] for group, of in found.items() if len(of[metric]) > 1}:
            section.blocks.append(_figure(grid, painter, drawn, metric))
    section.data["curves"] = [
        grid.row(group, {"round": number, "metric": metric.name} | point.columns(), ["round"])
        for group, of in found.items()
        for metric, curve in of.items()
        for number, point in curve.items()
    ]
    return section


def _curves(grid: Grid, group: SeedGroup, metrics: list[Metric]) -> dict[Metric, Curve]:
    values: dict[Metric, dict[int, list[float]]] = {metric: {} for metric in metrics}
    for details in filter(None, map(grid.details, group.runs.values())):
        for record in details["history"]:
            for metric, by_round in values.items():
                if (value := metric.value(record)) is not None:
                    by_round.setdefault(record["round"], []).append(value)
    return {
        metric: {number: point for number in sorted(by_round) if (point := estimate(by_round[number]))}
        for metric, by_round in values.items()
    }


def _figure(grid: Grid, painter: plotting.Painter, drawn: dict[SeedGroup, Curve], metric: Metric) -> Figure:
    scenarios, cut = plotting.first([*grid.scenarios(drawn).items()], plotting.MAX_PANELS, "scenarios")
    titles = [labels.joined(scenario) for scenario, _ in scenarios]
    canvas = plotting.canvas(titles, 2.6 if len(titles) < 4 else 1.9, widths=(2.0, 5.0), sharey=True)
    styles, handles, unnamed = plotting.line_styles(grid), {}, {}
    marks: dict[str, Any] = {}
    banded = len(styles) <= MAX_BANDS and any(point.n > 1 for curve in drawn.values() for point in curve.values())
    for panel, (_, groups) in zip(canvas.panels, scenarios, strict=True):
        for group in groups:
            rounds, points = zip(*drawn[group].items(), strict=True)
            means = [point.mean for point in points]
            if not (style := styles.get(group.method)):
                (unnamed["the others"],) = panel.plot(rounds, means, color=plotting.PALE, linewidth=0.8, zorder=1.5)
                continue
            (handles[group.method],) = panel.plot(rounds, means, markevery=max(1, len(rounds) // 4), ms=3.5, **style)
            if banded and any(point.overruns for point in points):
                for number, point in drawn[group].items():
                    plotting.spread(panel, point, number, style["color"])
            elif banded:
                low, high = ([point.mean + side * (point.margin or 0) for point in points] for side in (-1, 1))
                panel.fill_between(rounds, low, high, color=style["color"], alpha=0.12, linewidth=0)
        marks |= _mark_attackers(panel, groups)
        panel.locator_params(axis="x", nbins=4, integer=True)
        panel.grid(axis="y")
        canvas.note(panel, doubts.lines(groups))
    canvas.panels[0].set_ylim(plotting.percent_limits(*canvas.panels[0].get_ylim()))
    canvas.legend(handles | unnamed | marks)
    canvas.label("Round", f"{metric.title} (%)")
    spread = "Bands and bars are 95% intervals." if banded else "curves.csv has each point's n and interval."
    spread += f" {plotting.seeds_meaning(point for curve in drawn.values() for point in curve.values())}" * banded
    others = "Those that score worse overall are in grey: name them with --where." if unnamed else ""
    name = f"curves-{metric.name.replace('_', '-')}"
    return painter.finish(canvas, name, f"{metric.title} by round", f"{spread} {others} {cut}")


def _mark_attackers(panel: Any, groups: list[SeedGroup]) -> dict[str, Any]:
    """A line at each round in mid-run that is the attackers' first or last. Returns them for the legend."""
    configs, marks = [group.config for group in groups if group.attacked], {}
    joining = {at["attack.first_round"] for at in configs if at.get("attack.first_round", 1) > 1}
    leaving = {at["attack.last_round"] for at in configs if (at.get("attack.last_round") or math.inf) < at["rounds"]}
    for meaning, rounds, dashes in (("attackers join", joining, "-."), ("attackers leave", leaving, "--")):
        for number in sorted(rounds):
            marks[meaning] = panel.axvline(number, color=plotting.VERMILION, linestyle=dashes, linewidth=0.7, zorder=1)
    return marks
