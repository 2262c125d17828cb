"""A table whose cells can each say where they lie, and how its header is recognised."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats

MAX_COLUMNS = 100_000
MAX_TITLE_ROWS = 100
# What pandas and R call a column of row numbers.
_UNNAMED = re.compile(r"|unnamed:_\d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|rownames|row\.names|\.\.\.\d+")


def folded(name: str) -> str:
    """The form in which names of columns are compared."""
    return "_".join(unicodedata.normalize("NFKC", name).lower().split())


class NoHeader(formats.Unreadable):
    """Some tables may go without one."""


@dataclass(frozen=True)
class Header:
    """The header is the first row with all the names of one of the `choices`, of which earlier ones are preferred.

    `wanted` and `advice` go into the error. `keep` picks the columns to read, given all their folded names.
    """

    choices: Sequence[Sequence[str]]
    wanted: str
    advice: str = ""
    keep: Callable[[list[str]], list[int]] | None = None

    def best(self, rows: Iterable[list[str]]) -> list[list[str]] | None:
        """The rows up to and with the header."""
        choices = [set(map(folded, names)) for names in self.choices]
        found, top = None, []
        for row, _ in zip(rows, range(MAX_TITLE_ROWS + 1), strict=False):
            top.append(row)
            names = set(map(folded, set(row)))
            met = next((rank for rank, choice in enumerate(choices) if choice <= names), None)
            if met is not None and (found is None or met < found[0]):
                found = met, list(top)
                if met == 0:
                    break
        return found and found[1]

    def missing(self, path: Path, first: str, how: str = "") -> NoHeader:
        start = f"starts with {first[:100]!r}" if first else "is empty"
        cause = f"no row near its top names {self.wanted}{how}. It {start}.{self.advice}"
        return NoHeader(f"cannot read {formats.shown(path)}: {cause}")


class Spreadsheet:
    """`cells` is an Arrow table with a column for each name in `header`. Rows and columns are numbered from 0.

    `places` has each row's number in the file, as a spreadsheet shows it. `index` is one that pandas only described.
    """

    separator = ""
    index: np.ndarray | None = None

    def __init__(self, path: Path, header: list[str], cells: Any, places: np.ndarray | None = None) -> None:
        self.path, self.cells, self._places = path, cells, places
        self.dropped: list[str] = []
        self.rename(header)

    def __len__(self) -> int:
        return int(self.cells.num_rows)

    def rename(self, header: list[str]) -> None:
        # NumPy writes a header as a comment.
        self.header = [
            name.strip() if column else name.strip().removeprefix("# ") for column, name in enumerate(header)
        ]
        self._named: dict[str, list[int]] = defaultdict(list)
        for column, name in enumerate(map(folded, self.header)):
            self._named["" if _UNNAMED.fullmatch(name) else name].append(column)

    def numbered(self) -> Self:
        self.rename([str(column + 1) for column in range(len(self.header))])
        return self

    def with_width(self, count: int) -> Self:
        if len(self.header) != count:
            raise self.error(0, 0, f"a line needs {count} cell(s), but this one has {len(self.header):,}.")
        return self

    def row(self, row: int) -> list[Any]:
        return [column[row].as_py() for column in self.cells.columns]

    def use_first_row_as_header(self) -> None:
        self.rename(self.row(0))
        self.leave_out(np.arange(len(self)) == 0)

    def leave_out(self, rows: np.ndarray, reason: str = "") -> None:
        """`rows` is a mask. A `reason` goes to the notes."""
        if not rows.any():
            return
        if reason:
            first = self.row_in_file(int(rows.argmax()))
            self.dropped.append(f"Left out of {self.path.name} {reason}: {rows.sum():,} rows, from row {first} on.")
        self._places = np.flatnonzero(~rows) + 1 if self._places is None else self._places[~rows]
        self.cells = self.cells.filter(~rows)

    def follow_header(self, titles: list[list[str]]) -> Self:
        """Accounts for the rows above the header, and for its repeats, which joining files leaves."""
        if whole := sum(filled(title) >= max(2, filled(self.header)) for title in titles):
            self.dropped.append(f"{whole:,} full rows above the header of {self.path.name} were left out.")
        named = [column for column, name in enumerate(self.header) if name]
        repeats = np.full(len(self), len(named) > 1)
        for column in reversed(named):
            if not repeats.any():
                break
            texts = pc.utf8_trim(self.cells.column(column), ' \t\u00a0\ufeff"')
            repeats &= pc.equal(pc.utf8_lower(texts), self.header[column].lower()).to_numpy()
        self.leave_out(repeats, "for repeating the header")
        return self

    def row_in_file(self, row: int) -> int:
        return row + 1 if self._places is None or row >= len(self._places) else int(self._places[row])

    def error(self, row: int, column: int, problem: str) -> InputError:
        name = repr(self.header[column][:80]) if self.header[column] else column + 1
        return formats.unreadable(self.path, f"row {self.row_in_file(int(row))}, column {name}: {problem}")

    def find(self, name: str) -> int | None:
        columns = self._named.get(folded(name), []) if name.strip() else []
        if len(columns) > 1:
            raise formats.unreadable(self.path, f"it has two columns named {name[:80]!r}.")
        return columns[0] if columns else None

    def first_of(self, names: Iterable[str]) -> int | None:
        return next((column for column in map(self.find, names) if column is not None), None)

    def column(self, name: str, setting: str) -> int:
        if (column := self.find(name)) is None:
            raise formats.unreadable(self.path, f"it has no column {name!r} ({setting}), only {listed(self.header)}.")
        return column

    def unnamed(self) -> list[int]:
        return self._named.get("", [])

    def is_nested(self, column: int) -> bool:
        return bool(pa.types.is_nested(self.cells.column(column).type))

    def text(self, column: int) -> Any:
        """An Arrow array of stripped texts, with "" for what is missing."""
        return as_text(self.cells.column(column))

    def filled_text(self, column: int) -> Any:
        texts = self.text(column)
        if (row := pc.index(texts, "").as_py()) >= 0:
            raise self.error(row, column, "the cell is empty.")
        return texts

    def is_blank(self, column: int) -> bool:
        return not self.is_nested(column) and not pc.any(pc.not_equal(self.text(column), "")).as_py()


def as_text(values: Any) -> Any:
    if pa.types.is_floating(values.type):
        # A column of whole numbers with a gap is stored as floats.
        values = pc.if_else(pc.is_nan(values.cast(pa.float64())), None, values.cast(pa.float64()))
        if not pc.any(pc.or_(pc.not_equal(pc.floor(values), values), pc.greater(pc.abs(values), 2.0**53))).as_py():
            values = values.cast(pa.int64())
    texts = pc.utf8_trim_whitespace(values.cast(pa.large_string()).fill_null(""))
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def holds(texts: Any, mark: bytes) -> bool:
    """A quick look at the bytes behind an Arrow array of texts. Those of a slice include its neighbours'."""
    data = texts.buffers()[2]
    return data is not None and mark in data.to_pybytes()


def listed(names: Any, most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(str(name)[:60]) for name in names[:most]) + more


def filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"it has {columns:,} columns, past the limit of {MAX_COLUMNS:,}.")
