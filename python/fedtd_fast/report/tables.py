"""Tables laid out as in the papers: a row per method, and a run of columns per dataset."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence

from fedtd_fast.report import labels
from fedtd_fast.report.document import Entry, Table
from fedtd_fast.report.estimates import Estimate, Metric
from fedtd_fast.report.grid import Grid, Group, grouped

MAX_COLUMNS = 15


def pivot(
    grid: Grid,
    metrics: Sequence[Metric],
    entry: Callable[[Group, Metric], Entry],
    *,
    name: str,
    title: str,
    caption: str,
    folded: bool = False,
) -> list[Table]:
    """Every box is one group. Axes that the rows and columns cannot hold each split the table in several."""
    boxes = {(group, metric): entry(group, metric) for group in grid.groups for metric in metrics}
    filled = [group for group in grid.groups if any(boxes[group, metric].n for metric in metrics)]
    tables: list[Table] = []
    for place, columns in _pages(grid, filled, MAX_COLUMNS // max(1, len(metrics))):
        kept = {
            heading: [metric for metric in metrics if any(boxes[group, metric].n for group in column.values())]
            for heading, column in columns.items()
        }
        slots = [(columns[heading], metric) for heading in kept for metric in kept[heading]]
        used = [metric for metric in metrics if any(metric in found for found in kept.values())]
        rows = [
            [Entry(method), *(boxes[at[method], metric] if method in at else Entry() for at, metric in slots)]
            for method in grid.methods
            if any(method in column for column in columns.values())
        ]
        header = [grid.method_title.capitalize(), *(metric.short for _, metric in slots)]
        spans = [("", 1), *((heading, len(found)) for heading, found in kept.items())] if any(columns) else []
        table = Table(f"{name}-{len(tables) + 1}", titled(title, place), "", header, rows, spans, folded=folded)
        tables.append(with_counts(table, f"{legend(used)} {caption}"))
    return tables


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


def difference(found: Estimate | None, metric: Metric) -> Entry:
    tone = metric.sign * found.direction if found else 0
    return Entry.of(found, signed=True, tone=tone, bold=bool(tone))


def legend(metrics: Sequence[Metric]) -> str:
    return "; ".join(f"{metric.short}: {metric.title.lower()}" for metric in metrics) + "."


def titled(title: str, place: Sequence[str]) -> str:
    return f"{title}: {where}" if (where := labels.joined(place)) else title


def _pages(
    grid: Grid, groups: list[Group], width: int
) -> Iterator[tuple[tuple[str, ...], dict[str, dict[str, Group]]]]:
    """Each table's place, and its groups by column and row."""
    across = max(
        grid.scenario_axes,
        key=lambda axis: (axis == "dataset", len({group.level(axis) for group in groups})),
        default=None,
    )
    for place, members in grouped(groups, lambda group: grid.beside(group, across)).items():
        columns = list(grouped(members, lambda group: group.level(across) if across else "").items())
        for start in range(0, len(columns), width):
            page = columns[start : start + width]
            yield place, {heading: {group.method: group for group in column} for heading, column in page}
