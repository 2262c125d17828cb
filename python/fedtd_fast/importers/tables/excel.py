"""The sheets of an Excel workbook, through openpyxl. A formula gives its saved value, and macros are never run."""

import contextlib
import functools
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.tables.table import Header, Spreadsheet, check_width, filled, listed

ENDINGS = (".xlsx", ".xlsm")
MAX_BYTES = 2**29
MAX_CELLS = 20_000_000
# Excel's own.
MAX_ROWS = 2**20


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in ENDINGS and not path.is_dir()


def sheets(path: Path) -> list[Path]:
    """Each as `book.xlsx/name`."""
    with formats.reading(path):
        return [path / name for name in _sheet_names(path.absolute(), formats.stamp(path))]


def read(path: Path, header: Header | None) -> Spreadsheet:
    """`path` is a sheet, or a workbook of which only one sheet has the header."""
    whole = is_workbook(path)
    with _opened(path if whole else path.parent) as book:
        named = {sheet.title: sheet for sheet in book.worksheets}
        chosen = [name for name in named if whole or name.casefold() == path.name.casefold()]
        if not chosen:
            raise InputError(f"there is no such sheet, only {listed(named)}.")
        tops = {name: _top(named[name], header) for name in chosen}
        found = {name: top for name, top in tops.items() if top is not None}
        if len(found) > 1:
            raise InputError(f"the sheets {listed(found)} could each be the table. Name one in data.sheet.")
        if not found:
            first = next((", ".join(row) for row in _rows(named[chosen[0]]) if row), "")
            raise header.missing(path, first) if header else InputError("it is empty.")
        ((name, top),) = found.items()
        table = _table(path, _rows(named[name]), top)
    if whole and (others := [other for other in named if other != name]):
        table.dropped.append(f"These sheets of {path.name} are unused: {listed(others, 100)}.")
    return table.follow_header(top[:-1]) if header else table.numbered()


@functools.lru_cache(maxsize=8)
def _sheet_names(path: Path, stamp: object) -> list[str]:
    with _opened(path) as book:
        return [sheet.title for sheet in book.worksheets]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        formats.require_memory(4 * formats.archive_size(archive, MAX_BYTES))
    # It warns of styles and other parts that we do not read.
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        yield openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _rows(sheet: Any) -> Iterator[list[str]]:
    """As texts, without the empty cells at their ends."""
    # Some writers declare a wrong size, at which openpyxl would stop.
    sheet.reset_dimensions()
    seen = letters = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > MAX_ROWS or (seen := seen + len(values)) > MAX_CELLS:
            raise _too_large()
        cells = ["" if value is None else str(value) for value in values]
        # Any number of cells can share one long text.
        formats.check_size(letters := letters + sum(map(len, cells)), MAX_BYTES)
        while cells and not cells[-1].strip():
            cells.pop()
        yield cells


def _top(sheet: Any, header: Header | None) -> list[list[str]] | None:
    """The rows that are not data, or None if the sheet holds no such table."""
    if header is None:
        return [] if any(_rows(sheet)) else None
    return header.best(_rows(sheet))


def _table(path: Path, rows: Iterator[list[str]], top: list[list[str]]) -> Spreadsheet:
    data = {number: row for number, row in enumerate(rows, 1) if number > len(top) and filled(row)}
    names = top[-1] if top else []
    check_width(width := max(map(len, (names, *data.values()))))
    if width * len(data) > MAX_CELLS:
        raise _too_large()
    columns = itertools.zip_longest([""] * width, *data.values(), fillvalue="")
    cells = pa.table({str(number): pa.array(column[1:], pa.string()) for number, column in enumerate(columns)})
    return Spreadsheet(path, names + [""] * (width - len(names)), cells, np.fromiter(data, int))


def _too_large() -> InputError:
    return InputError(f"a sheet is past the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. Save it as CSV.")
