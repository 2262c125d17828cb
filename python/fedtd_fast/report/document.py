"""The parts of a report. They hold plain text only: each format escapes it as it is written."""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from fedtd_fast.report.estimates import Estimate
from fedtd_fast.report.labels import ABSENT
from fedtd_fast.studies.store import Record

LONGEST_UNBROKEN = 16


@dataclass(frozen=True)
class Box:
    """One box of a table. `aside` is set small, `mark` is raised, and `tone` is 1 for better and −1 for worse.

    `failed` marks the figures of a group whose model or attack failed, and `verdict` says so under one of them.
    """

    text: str = ABSENT
    aside: str = ""
    mark: str = ""
    bold: bool = False
    tone: int = 0
    n: int = 0
    failed: bool = False
    verdict: str = ""

    def muted(self) -> "Box":
        return replace(self, bold=False, tone=0, failed=True)

    @classmethod
    def of(cls, found: Estimate | None, *, signed: bool = False, **looks: Any) -> "Box":
        if found is None:
            return cls()
        margin = "" if found.margin is None else f"±{found.margin:.1f}"
        return cls(number(found.mean, signed=signed), margin, n=found.n, **looks)


@dataclass(frozen=True)
class Table:
    """`spans` are headings over runs of columns. The first `labels` columns hold text, and the others numbers.

    A table with no `name` is for the page only. `remarks` are verdicts that concern whole rows or columns.
    """

    name: str
    title: str
    caption: str
    header: list[str]
    rows: list[list[Box]]
    spans: list[tuple[str, int]] = field(default_factory=list)
    labels: int = 1
    folded: bool = False
    remarks: list[str] = field(default_factory=list)

    @property
    def wide(self) -> bool:
        """Then asides go under their values, not beside them."""
        return len(self.header) > 6

    @property
    def span_starts(self) -> list[int]:
        return list(itertools.accumulate((width for _, width in self.spans), initial=0))[:-1]

    @property
    def span_headings(self) -> dict[int, str]:
        """By the column at which each begins."""
        return {start: heading for start, (heading, _) in zip(self.span_starts, self.spans, strict=True) if heading}


@dataclass(frozen=True)
class Sheet:
    """`files` maps a suffix to the picture in that format. `narrow` is an SVG for phones, if one is needed."""

    name: str
    files: dict[str, bytes]
    narrow: bytes = b""


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    caption: str
    sheets: list[Sheet]


@dataclass(frozen=True)
class Notes:
    title: str
    lines: list[str]


@dataclass(frozen=True)
class Command:
    """A line for the reader's shell."""

    command: str
    purpose: str = ""


@dataclass
class Section:
    """`data` maps the name of a CSV file to its rows."""

    name: str
    title: str
    text: str = ""
    blocks: list[Table | Figure | Notes | Command] = field(default_factory=list)
    data: dict[str, list[Record]] = field(default_factory=dict)


def has_long_word(text: str) -> bool:
    """Only such a word may be broken between its letters, where the page has no room for it."""
    return any(len(word) > LONGEST_UNBROKEN for word in re.split(r"[\s-]", text))


def number(value: float, *, signed: bool = False) -> str:
    return f"{value:{'+' if signed else ''}z.1f}".replace("-", "−")
