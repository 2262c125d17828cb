"""Tables laid out as in the papers: a row per method, and a run of columns per dataset."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fedtd_fast.report import doubts, labels
from fedtd_fast.report.document import Box, Table
from fedtd_fast.report.estimates import Estimate, Metric
from fedtd_fast.report.grid import Grid, SeedGroup, grouped

Item = TypeVar("Item")
Columns = dict[str, dict[str, SeedGroup]]
# So many columns of numbers fit the width of A4.
MAX_COLUMNS = 9
KNOWN = {"own": "only their own data", "rule": "the defense", "updates": "the defense and all updates"}
FROM_SUCCESS = ("attack_success", "failure_rate", "balanced")


def pivot(
    grid: Grid,
    metrics: Sequence[Metric],
    entry: Callable[[SeedGroup, Metric], Box],
    *,
    name: str,
    title: str,
    caption: str,
    folded: bool = False,
    groups: Sequence[SeedGroup] | None = None,
    judged: bool = True,
    reading_said: bool = False,
) -> list[Table]:
    """Every box is one group. Axes that the rows and columns cannot hold each split the table in several.

    If `judged`, the groups' verdicts stand with their numbers. With `reading_said`, `caption` itself says what attack
    success counts.
    """
    boxes = {(group, metric): entry(group, metric) for group in groups or grid.groups for metric in metrics}
    tables: list[Table] = []
    for some in even_parts(metrics, MAX_COLUMNS):
        filled = [group for group in groups or grid.groups if any(boxes[group, metric].n for metric in some)]
        for place, columns in _pages(grid, filled, MAX_COLUMNS // len(some)):
            methods = [method for method in grid.methods if any(method in column for column in columns.values())]
            header, spans, rows = [grid.method_title.capitalize()], [("", 1)], [[Box(method)] for method in methods]
            for heading, column in columns.items():
                kept = [at for at in some if at in grid.chosen or any(boxes[group, at].n for group in column.values())]
                header += [metric.heading for metric in kept]
                spans.append((heading, len(kept)))
                for row, group in zip(rows, map(column.get, methods), strict=True):
                    run = [boxes[group, metric] if group else Box() for metric in kept]
                    row += flagged(run, group, kept) if group and judged else run
            alone = [*columns] if len(columns) == 1 else []
            table = Table(f"{name}-{len(tables) + 1}", titled(title, [*place, *alone]), "", header, rows, folded=folded)
            table = dataclasses.replace(table, spans=spans * any(columns), remarks=_remarks(columns) * judged)
            tables.append(with_counts(table, f"{caption} {reading(grid, some) * (not reading_said)}".strip()))
    return tables


def reading(grid: Grid, metrics: Sequence[Metric]) -> str:
    """A table may be copied into a paper alone, so its caption says what success counts and what attackers knew."""
    return f"{grid.reading * any(metric.name in FROM_SUCCESS for metric in metrics)} {knowledge(grid)}".strip()


def knowledge(grid: Grid) -> str:
    """Earlier releases did not record it."""
    by_level = grouped((at for at in grid.groups if at.result.get("knowledge")), lambda at: at.result["knowledge"])
    if len(by_level) < 2:
        return "".join(f"Attackers know {KNOWN[level]}." for level in by_level)
    axes = [axis for axis in grid.axes if any(_parts_by(axis, at, grid.groups) for at in by_level.values())]
    named = (
        f"{KNOWN[level]} ({doubts.some([labels.joined(map(group.level, axes)) or group.method for group in groups])})"
        for level, groups in by_level.items()
    )
    return f"Attackers know {' or '.join(named)}."


def _parts_by(axis: str, some: list[SeedGroup], groups: list[SeedGroup]) -> bool:
    """Whether some of the axis's levels under attack are absent from `some`."""
    return {group.level(axis) for group in some} < {group.level(axis) for group in groups if group.attacked}


def flagged(run: list[Box], group: SeedGroup, metrics: Sequence[Metric]) -> list[Box]:
    """The boxes of one group, which begin with those of `metrics`. If it failed, none stands out, and the first says
    why. If the attack broke it in some seeds only, the box of the attack's success says so."""
    if not group.findings.failed:
        of_attack = (at for at, metric in enumerate(metrics) if metric.name.startswith(("attack_", "failure_")))
        place, said = next(of_attack, 0), group.findings.defense
        return [dataclasses.replace(box, verdict=said) if at == place and said else box for at, box in enumerate(run)]
    first, *others = map(Box.muted, run)
    return [dataclasses.replace(first, verdict=doubts.failure(group.findings)), *others]


def fitted(table: Table) -> list[Table]:
    """A table without spans, cut into as many as its columns need."""
    parts = even_parts(range(table.labels, len(table.header)), MAX_COLUMNS - 1)
    return [
        dataclasses.replace(
            table,
            name=f"{table.name}-{number}" if number > 1 else table.name,
            title=f"{table.title}, continued" if number > 1 else table.title,
            header=[table.header[at] for at in kept],
            rows=[[row[at] for at in kept] for row in table.rows],
        )
        for number, kept in enumerate(([*range(table.labels), *part] for part in parts), 1)
    ]


def even_parts(items: Sequence[Item], limit: int) -> list[Sequence[Item]]:
    size = math.ceil(len(items) / math.ceil(len(items) / limit)) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def with_counts(table: Table, caption: str) -> Table:
    """Says in the caption how many seeds most boxes have, and marks the boxes that have another number."""
    counts = [entry.n for row in table.rows for entry in row if entry.n]
    usual = statistics.mode(counts)
    rows = [
        [
            entry if entry.n in (0, usual) else dataclasses.replace(entry, mark=f"{entry.mark}n={entry.n}")
            for entry in row
        ]
        for row in table.rows
    ]
    seeds = "One seed, so no interval" if usual == 1 else f"Means of n = {usual} seeds"
    spread = any(entry.aside.startswith("±") for row in rows for entry in row)
    said = f"{seeds}{', unless marked' if len(set(counts)) > 1 else ''}.{' ± is the 95% interval.' if spread else ''}"
    return dataclasses.replace(table, rows=rows, caption=f"{caption} {said}".strip())


def difference(found: Estimate | None, metric: Metric) -> Box:
    tone = metric.sign * found.direction if found else 0
    return Box.of(found, signed=True, tone=tone, bold=bool(tone))


def titled(title: str, place: Sequence[str]) -> str:
    return f"{title}: {where}" if (where := labels.joined(place)) else title


def _remarks(columns: Columns) -> list[str]:
    """The doubts that are not spelt out in the boxes, each once for all the columns that share it."""
    places: dict[tuple[str, str], list[str]] = {}
    for heading, column in columns.items():
        in_boxes = {group.findings.model for group in column.values() if group.findings.model_failed}
        in_boxes |= {group.findings.defense for group in column.values()}
        for words, who in doubts.concerned([*column.values()], lambda group: group.method).items():
            if words not in in_boxes:
                places.setdefault((who, words), []).append(heading)
    return [
        f"{who}{f' ({doubts.some(headings)})' * (len(headings) < len(columns))}: {words}"
        for (who, words), headings in places.items()
    ]


def _pages(grid: Grid, groups: list[SeedGroup], width: int) -> Iterator[tuple[tuple[str, ...], Columns]]:
    """Each table's place, and its groups by column and row."""
    across = max(
        grid.scenario_axes,
        key=lambda axis: (axis == "dataset", len({group.level(axis) for group in groups})),
        default=None,
    )
    for place, members in grouped(groups, lambda group: grid.beside(group, across)).items():
        columns = list(grouped(members, lambda group: group.level(across) if across else "").items())
        for page in even_parts(columns, width):
            yield place, {heading: {group.method: group for group in column} for heading, column in page}
