"""Time and scores against the number of clients."""

from typing import Any

from fedtd_fast.report import doubts, labels, plotting, tables
from fedtd_fast.report.document import Figure, Section
from fedtd_fast.report.estimates import Metric
from fedtd_fast.report.grid import Grid, Group, grouped

TIMES = (Metric("seconds_per_round", "Seconds per round", "", -1),)
MAX_FIGURES = 6


def scaling(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("scaling", "Scaling")
    if (axis := grid.axis_of("clients")) is None or not grid.scores:
        return section
    sweeps = grouped(grid.by_scenario(), lambda group: grid.beside(group, axis))
    varied = [(place, groups) for place, groups in sweeps.items() if len({at.config["clients"] for at in groups}) > 1]
    shown, section.text = plotting.first(varied, MAX_FIGURES, "scenarios")
    for number, (place, groups) in enumerate(shown, 1):
        section.blocks.append(_figure(grid, painter, axis, groups, f"scaling-{number}", place))
    return section


def _figure(
    grid: Grid, painter: plotting.Painter, axis: str, groups: list[Group], name: str, place: tuple[str, ...]
) -> Figure:
    metrics = [*TIMES, *(metric for metric in grid.drawn if any(group.values(metric) for group in groups))]
    canvas = plotting.canvas([metric.title + " (%)" * (metric not in TIMES) for metric in metrics], 2.5)
    # When the rows are the client counts themselves, all of them make one line.
    alone = axis in grid.method_axes
    lines = grouped(groups, lambda group: labels.level("defense", group.defense) if alone else group.method)
    styles: dict[str, Any] = plotting.line_styles(grid)
    styles = {line: {"color": plotting.BLUE, "marker": "o"} for line in lines} if alone else styles
    handles, counts = {}, sorted({group.config["clients"] for group in groups})
    for panel, metric in zip(canvas.panels, metrics, strict=True):
        for line, members in lines.items():
            points = [(group.config["clients"], found) for group in members if (found := group.mean(metric))]
            points.sort(key=lambda point: point[0])
            x, y = [clients for clients, _ in points], [found.mean for _, found in points]
            style = styles.get(line, {"color": plotting.PALE, "zorder": 1.5})
            (handles[line if line in styles else "the others"],) = panel.plot(x, y, **style)
            if line in styles and metric not in TIMES:
                margins = [found.margin or 0 for _, found in points]
                panel.errorbar(x, y, yerr=margins, fmt="none", color=style["color"], alpha=0.5, elinewidth=0.8)
        _scale(panel, counts, timed=metric in TIMES)
        canvas.note(panel, doubts.lines(groups, lambda at: at.method if alone else f"{at.method} at {at.level(axis)}"))
    canvas.legend(handles)
    canvas.label("Clients")
    changing = sorted({option for members in lines.values() for option in _differing(members)} - {"clients"})
    caption = "Means over seeds; scores have 95% intervals where there are several."
    caption += f" Along with the clients, these change: {', '.join(changing)}." if changing else ""
    return painter.finish(canvas, name, tables.titled("By number of clients", place), caption)


def _scale(panel: Any, counts: list[int], *, timed: bool) -> None:
    from matplotlib import ticker

    panel.set_xscale("log")
    panel.set_xticks(counts, [f"{count:,}" for count in counts])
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


def _differing(groups: list[Group]) -> set[str]:
    names = {name for group in groups for name in group.options}
    return {name for name in names if any(at.options.get(name) != groups[0].options.get(name) for at in groups)}
