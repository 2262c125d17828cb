"""Scores along each axis whose values are numbers, and times too along the number of clients."""

import itertools
from collections.abc import Callable
from typing import Any

from fedtd_fast.report import doubts, labels, plotting, tables
from fedtd_fast.report.document import Figure, Section
from fedtd_fast.report.estimates import Metric
from fedtd_fast.report.grid import Grid, SeedGroup, grouped

TIME = Metric("seconds_per_round", "Seconds per round", "", -1)
# An axis whose largest value is so many times its least is logarithmic.
WIDE_RANGE = 30
MAX_TICKS = 6
Position = Callable[[SeedGroup], float]


def scaling(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("scaling", "Scaling")
    if (axis := grid.axis_of("clients")) is not None and grid.scores:
        section.blocks += _figures(grid, painter, axis, lambda group: group.config["clients"], "scaling", timed=True)
    return section


def sweeps(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("sweeps", "Along numeric axes")
    varying = (axis for axis in grid.axes if axis in (*grid.scenario_axes, *grid.method_axes))
    numeric = (axis for axis in varying if all(type(value) in (int, float) for value in grid.study.axes[axis]))
    for number, axis in enumerate((axis for axis in numeric if axis != grid.axis_of("clients")), 1):
        section.blocks += _figures(grid, painter, axis, lambda group: group.axes[axis], f"sweep-{number}")  # noqa: B023
    return section


def _figures(
    grid: Grid, painter: plotting.Painter, axis: str, position: Position, name: str, *, timed: bool = False
) -> list[Figure]:
    """One figure, with a row of panels for each place on the other axes. None, if no place has two points."""

    def line(group: SeedGroup) -> str:
        others = labels.joined(group.level(other) for other in grid.method_axes if other != axis)
        return group.method if axis not in grid.method_axes else others or labels.level("defense", group.defense)

    def point(group: SeedGroup) -> str:
        return f"{line(group)} at {position(group):,g}" if axis in group.axes else line(group)

    def positions(groups: list[SeedGroup]) -> dict[float, SeedGroup]:
        return {position(group): group for group in groups if axis in group.axes}

    metrics, is_share = [TIME] * timed + grid.drawn, axis == grid.axis_of("malicious")
    found = grouped(grid.by_scenario(), lambda group: grid.beside(group, axis)).items()
    varied = [(place, groups) for place, groups in found if len(positions(groups)) > 1]
    if not varied or not metrics:
        return []
    shown, cut = plotting.first(varied, plotting.MAX_PANELS // len(metrics), "scenarios")
    panels = [*itertools.product(shown, metrics)]
    titles = [f"{labels.joined(place)}\n{at.title}{' (%)' * (at != TIME)}".strip() for (place, _), at in panels]
    canvas = plotting.canvas(titles, 2.5 if len(shown) == 1 else 2.1, together=len(metrics))
    styles, handles = plotting.line_styles(grid, line), {}
    for panel, ((_, groups), metric) in zip(canvas.panels, panels, strict=True):
        for title, members in grouped(groups, line).items():
            style = styles.get(title, {"color": plotting.PALE, "zorder": 1.5})
            if drawn := _draw(panel, positions(members), members[0], metric, style, spread=title in styles):
                handles[title if title in styles else "the others"] = drawn
        _scale(panel, positions(groups), counted=is_share, timed=metric == TIME)
        canvas.note(panel, doubts.lines(groups, point))
    canvas.legend(handles)
    canvas.label("Attackers' share (and number)" if is_share else "Clients" if timed else labels.plain(axis))
    lines = [members for _, groups in shown for members in grouped(groups, line).values()]
    changing = sorted({option for members in lines for option in _differing(members)} - {axis, "clients" * timed})
    means = (group.mean(metric) for (_, groups), metric in panels if metric != TIME for group in groups)
    caption = f"""
        Means over seeds; scores have 95% intervals where there are several. {plotting.seeds_meaning(means)}
        {"A level line is a method that the axis does not affect." * any(not positions(at) for at in lines)}
        {f"Along this axis, these change: {', '.join(changing)}." * bool(changing)}
        {tables.reading(grid, metrics)} {cut}"""
    return [painter.finish(canvas, name, "By number of clients" if timed else f"By {axis}", caption)]


def _draw(
    panel: Any, groups: dict[float, SeedGroup], first: SeedGroup, metric: Metric, style: dict[str, Any], *, spread: bool
) -> Any:
    """One line, if it has values. With no `groups` on the axis, it is level at the value of `first`."""
    if not groups:
        found = first.mean(metric)
        return found and panel.axhline(found.mean, **style | {"marker": ""})
    points = {x: found for x in sorted(groups) if (found := groups[x].mean(metric))}
    for x, found in points.items() if spread and metric != TIME else ():
        plotting.spread(panel, found, x, style["color"])
    return points and panel.plot([*points], [found.mean for found in points.values()], **style)[0]


def _scale(panel: Any, groups: dict[float, SeedGroup], *, counted: bool, timed: bool) -> None:
    """With `counted`, each tick also has its number of attackers."""
    from matplotlib import ticker

    places = sorted(groups)
    if places[0] > 0 and places[-1] >= WIDE_RANGE * places[0]:
        panel.set_xscale("log")
    along = panel.xaxis.get_transform().transform(places)
    ticks = [0]
    for at in range(1, len(places)):
        if along[at] - along[ticks[-1]] >= (along[-1] - along[0]) / MAX_TICKS:
            ticks.append(at)
    names = (f"{places[at]:,g}" + f"\n({groups[places[at]].counts['attackers']:,})" * counted for at in ticks)
    panel.set_xticks([places[at] for at in ticks], names)
    if timed:
        low, high = panel.dataLim.intervaly
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
        # The usual labels of a logarithmic axis are formulas, which the style turns off.
        panel.yaxis.set_major_formatter("{x:g}")
    else:
        panel.set_ylim(plotting.percent_limits(*panel.get_ylim()))
    panel.minorticks_off()
    panel.grid()


def _differing(groups: list[SeedGroup]) -> set[str]:
    names = {name for group in groups for name in group.options}
    return {name for name in names if any(at.options.get(name) != groups[0].options.get(name) for at in groups)}
