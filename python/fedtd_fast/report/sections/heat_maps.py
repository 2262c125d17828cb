"""Every defense against every attack. A study of one attack has its scenarios across instead."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtd_fast.evaluation.verdicts import BROKEN
from fedtd_fast.report import doubts, labels, plotting, tables
from fedtd_fast.report.document import Figure, Section
from fedtd_fast.report.estimates import Metric
from fedtd_fast.report.grid import Grid, SeedGroup, grouped

MAX_COLUMNS = 20
# In inches. A panel must fit a phone.
LEAST_COLUMN, LETTER, WIDEST_PANEL = 0.58, 0.066, 2.35


def heat_maps(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("heat-maps", "Heat maps")
    attack = axis if (axis := grid.axis_of("attack")) in grid.scenario_axes else None
    # The backdoor's measure first, then what the defense costs in accuracy.
    for metric in reversed(grid.drawn):
        groups = [group for group in grid.by_scenario() if group.values(metric)]
        if len({group.method for group in groups}) > 1 and len({group.scenario for group in groups}) > 1:
            section.blocks.append(_figure(grid, painter, groups, metric, attack))
    return section


def _figure(
    grid: Grid, painter: plotting.Painter, groups: list[SeedGroup], metric: Metric, attack: str | None
) -> Figure:
    def column(group: SeedGroup) -> str:
        return group.level(attack) if attack else "\n".join(group.scenario)

    maps = grouped(groups, lambda group: grid.beside(group, attack) if attack else ())
    shown, cut = plotting.first([*maps.items()], plotting.MAX_PANELS // 2, "maps")
    rows, cut_rows = plotting.first(grid.rows_of(groups), plotting.MAX_ROWS, "rows")
    columns, cut_columns = plotting.first([*dict.fromkeys(map(column, groups))], MAX_COLUMNS, "columns")
    each = max(LEAST_COLUMN, LETTER * plotting.longest_line(map(_folded, columns)))
    parts = [
        (place, part, [group for group in members if column(group) in part and group.method in rows])
        for place, members in shown
        for part in tables.even_parts(columns, max(1, int(WIDEST_PANEL / each)))
    ]
    parts = [part for part in parts if part[2]]
    width = each * len(parts[0][1])
    canvas = plotting.canvas(
        [labels.joined(place) for place, *_ in parts],
        0.85 + plotting.height_for(rows),
        margin=plotting.margin_for(rows),
        widths=(max(1.5, width), 1.4 * max(1.5, width)),
        sharey=True,
    )
    for panel, (_, part, members) in zip(canvas.panels, parts, strict=True):
        image = _draw(panel, {(rows.index(at.method), part.index(column(at))): at for at in members}, metric)
        panel.set_xticks(range(len(part)), [_folded(name) for name in part], size=8)
        plotting.label_rows(panel, rows)
        panel.set(xlim=(-0.5, len(part) - 0.5), ylim=(len(rows) - 0.5, -0.5))
        canvas.note(panel, _notes(members, column))
    canvas.colour_bar(image, f"{metric.title} (%)")
    caption = f"""
        Means over seeds, in percent. Brighter is better for the defender. {plotting.failed_meaning(groups)}
        {"(1/3) means broken in 1 of 3 seeds." * any(" in " in group.findings.defense for group in groups)}
        {tables.reading(grid, [metric])} {cut} {cut_rows} {cut_columns}"""
    title = f"{metric.title} by {grid.method_title} and {attack or 'scenario'}"
    return painter.finish(canvas, f"heat-map-{metric.name.replace('_', '-')}", title, caption)


def _folded(name: str) -> str:
    return labels.wrapped(name, 9, 4)


def _notes(members: list[SeedGroup], column: Callable[[SeedGroup], str]) -> list[str]:
    """A doubt that a whole row or a whole column has names only that. Broken seeds stand in the boxes."""
    lines = []
    for words in dict.fromkeys(words for group in members for words in group.findings.doubts):
        if words.startswith(f"{BROKEN} in"):
            continue
        having = [group for group in members if words in group.findings.doubts]
        names = [f"{group.method} under {column(group)}" for group in having]
        for key in (lambda group: group.method, column, lambda group: doubts.EVERY):
            if not {*map(key, having)} & {key(group) for group in members if group not in having}:
                names = [*map(key, having)]
        lines.append(f"{doubts.some(names)}: {words}".replace("\n", ", "))
    return lines


def _draw(panel: Any, groups: dict[tuple[int, int], SeedGroup], metric: Metric) -> Any:
    """`groups` are by row and column. Those that failed get no colour."""
    matrix = np.full(np.max([*groups], axis=0) + 1, np.nan)
    for (y, x), group in groups.items():
        found, failed = group.mean(metric), group.findings.failed
        assert found is not None
        matrix[y, x] = np.nan if failed else found.mean
        colour = plotting.GREY if failed else "black" if metric.sign * (found.mean - 50) > 0 else "white"
        seeds = "/".join(re.findall(r"\d+", group.findings.defense))
        shown = f"{found.mean:.0f}" + " ×" * failed + f" ({seeds})" * bool(seeds)
        panel.text(x, y, shown, ha="center", va="center", color=colour, in_layout=False)
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    return panel.imshow(matrix, cmap="cividis" if metric.sign > 0 else "cividis_r", vmin=0, vmax=100)
