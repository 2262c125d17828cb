"""Every defense against every attack. A study of one attack has its scenarios across instead."""

import math
from typing import Any

from fedtd_fast.report import labels, plotting
from fedtd_fast.report.document import Figure, Section
from fedtd_fast.report.estimates import Metric
from fedtd_fast.report.grid import Grid, Group, grouped

MAX_COLUMNS = 20


def heat_maps(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("heat-maps", "Heat maps")
    attack = axis if (axis := grid.axis_of("attack")) in grid.scenario_axes else None
    # The backdoor's measure first, then what the defense costs in accuracy.
    for metric in reversed(grid.scores[:2]):
        groups = [group for group in grid.by_scenario() if group.values(metric)]
        if len({group.method for group in groups}) > 1 and len({group.scenario for group in groups}) > 1:
            section.blocks.append(_figure(grid, painter, groups, metric, attack))
    return section


def _figure(grid: Grid, painter: plotting.Painter, groups: list[Group], metric: Metric, attack: str | None) -> Figure:
    def column(group: Group) -> str:
        return group.level(attack) if attack else "\n".join(map(plotting.shortened, group.scenario))

    maps = grouped(groups, lambda group: grid.beside(group, attack) if attack else ())
    shown, cut = plotting.first([*maps.items()], plotting.MAX_PANELS // 2, "maps")
    rows, cut_rows = plotting.first(grid.rows_of(groups), plotting.MAX_ROWS, "rows")
    columns, cut_columns = plotting.first([*dict.fromkeys(map(column, groups))], MAX_COLUMNS, "columns")
    canvas = plotting.canvas(
        [labels.joined(place) for place, _ in shown],
        0.6 + 0.23 * len(rows),
        columns=min(5, MAX_COLUMNS // len(columns)),
        margin=2,
        panel_width=max(1.6, 0.8 * len(columns)),
        sharey=True,
    )
    for panel, (_, members) in zip(canvas.panels, shown, strict=True):
        means = {(group.method, column(group)): found.mean for group in members if (found := group.mean(metric))}
        image = _draw(panel, [[means.get((row, at), math.nan) for at in columns] for row in rows], metric)
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if _crowded(columns, len(shown)) else {}
        names = [name.replace("\n", ", ") if slanted else name for name in columns]
        panel.set_xticks(range(len(columns)), [plotting.shortened(name, 40) for name in names], **slanted)
        panel.set_yticks(range(len(rows)), map(plotting.shortened, rows))
    canvas.colour_bar(image, f"{metric.title} (%)")
    caption = f"Means over seeds, in percent. Brighter is better for the defender. {cut} {cut_rows} {cut_columns}"
    title = f"{metric.title} by {grid.method_title} and {attack or 'scenario'}"
    return painter.finish(canvas, f"heat-map-{metric.name.replace('_', '-')}", title, caption)


def _crowded(columns: list[str], maps: int) -> bool:
    longest = max(len(line) for name in columns for line in name.split("\n"))
    return longest > min(11, 105 / min(MAX_COLUMNS, maps * len(columns)))


def _draw(panel: Any, matrix: list[list[float]], metric: Metric) -> Any:
    image = panel.imshow(matrix, cmap="cividis" if metric.sign > 0 else "cividis_r", vmin=0, vmax=100)
    for y, row in enumerate(matrix):
        for x, value in enumerate(row):
            if not math.isnan(value):
                colour = "black" if metric.sign * (value - 50) > 0 else "white"
                panel.text(x, y, f"{value:.0f}", ha="center", va="center", color=colour, in_layout=False)
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    return image
