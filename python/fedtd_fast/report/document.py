"""The parts of a report. They hold plain text only: each format escapes it as it is written."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from fedtd_fast.report.estimates import Estimate
from fedtd_fast.report.labels import ABSENT
from fedtd_fast.studies.store import Record


@dataclass(frozen=True)
class Entry:
    """One box of a table. `aside` is set small, `mark` is raised, and `tone` is 1 for better and −1 for worse."""

    text: str = ABSENT
    aside: str = ""
    mark: str = ""
    bold: bool = False
    tone: int = 0
    n: int = 0

    @classmethod
    def of(cls, found: Estimate | None, *, signed: bool = False, **looks: Any) -> "Entry":
        if found is None:
            return cls()
        margin = "" if found.margin is None else f"±{found.margin:.1f}"
        return cls(number(found.mean, signed=signed), margin, n=found.n, **looks)


@dataclass(frozen=True)
class Table:
    """`spans` are headings over runs of columns. The first `labels` columns hold text, and the others numbers.

    A table with no `name` is for the page only.
    """

    name: str
    title: str
    caption: str
    header: list[str]
    rows: list[list[Entry]]
    spans: list[tuple[str, int]] = field(default_factory=list)
    labels: int = 1
    folded: bool = False

    @property
    def wide(self) -> bool:
        """Then asides go under their values, not beside them."""
        return len(self.header) > 10

    @property
    def span_starts(self) -> list[int]:
        return list(itertools.accumulate((width for _, width in self.spans), initial=0))[:-1]


@dataclass(frozen=True)
class Figure:
    """`files` maps a suffix to the picture in that format."""

    name: str
    title: str
    caption: str
    files: dict[str, bytes]


@dataclass(frozen=True)
class Notes:
    title: str
    lines: list[str]


@dataclass
class Section:
    """`data` maps the name of a CSV file to its rows."""

    name: str
    title: str
    text: str = ""
    blocks: list[Table | Figure | Notes] = field(default_factory=list)
    data: dict[str, list[Record]] = field(default_factory=dict)


def number(value: float, *, signed: bool = False) -> str:
    return f"{value:{'+' if signed else ''}z.1f}".replace("-", "−")
