"""A delimited or Parquet file as cells that stay as typed, and that can each say where they lie."""

import csv
import gzip
import itertools
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast import memory
from fedtd_fast.data import formats
from fedtd_fast.data.tables import SEPARATORS, folded
from fedtd_fast.errors import InputError

MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 2**24
MAX_TITLE_ROWS = 100
# What pandas and R call a column of row numbers.
_UNNAMED = re.compile(r"|unnamed:_\d+(\.\d+)?|__index_level_\d+__|rownames")


class Table(ABC):
    """`cells` is an Arrow table with a column for each name in `header`. Rows and columns are numbered from 0."""

    separator = ""

    def __init__(self, path: Path, header: list[str], cells: Any) -> None:
        self.path, self.header, self.cells = path, header, cells
        self.dropped: list[str] = []
        self._named: dict[str, list[int]] = defaultdict(list)
        for column, name in enumerate(header):
            self._named["" if _UNNAMED.fullmatch(folded(name)) else folded(name)].append(column)

    def __len__(self) -> int:
        return int(self.cells.num_rows)

    @abstractmethod
    def row_in_file(self, row: int) -> int:
        """As a spreadsheet numbers it."""

    def error(self, row: int, column: int, problem: str) -> InputError:
        name = repr(self.header[column]) if self.header[column] else column + 1
        return formats.unreadable(self.path, f"row {self.row_in_file(int(row))}, column {name}: {problem}")

    def find(self, name: str) -> int | None:
        columns = self._named.get(folded(name), []) if name.strip() else []
        if len(columns) > 1:
            raise formats.unreadable(self.path, f"it has two columns named {name!r}.")
        return columns[0] if columns else None

    def column(self, name: str, setting: str) -> int:
        if (column := self.find(name)) is None:
            raise formats.unreadable(self.path, f"it has no column {name!r} ({setting}), only {listed(self.header)}.")
        return column

    def unnamed(self) -> list[int]:
        return self._named.get("", [])

    def text(self, column: int) -> Any:
        """An Arrow array of stripped texts, with "" for what is missing."""
        return as_text(self.cells.column(column))

    def filled_text(self, column: int) -> Any:
        texts = self.text(column)
        if (row := pc.index(texts, "").as_py()) >= 0:
            raise self.error(row, column, "the cell is empty.")
        return texts

    def is_blank(self, column: int) -> bool:
        return not pc.any(pc.not_equal(self.text(column), "")).as_py()


def open_table(path: Path, wanted: Mapping[str, str]) -> Table:
    """`wanted` maps settings to the names of columns that the header must have."""
    with formats.reading(path):
        return Parquet(path) if path.suffix.lower() == ".parquet" else Delimited.under_header(path, wanted)


class Delimited(Table):
    def __init__(self, path: Path, separator: str, header: list[str], skip: int, *, keep_empty: bool = False) -> None:
        """The data start after `skip` rows. With `keep_empty`, only lines with nothing on them count as empty."""
        self.path, self.separator, self._skip, self._keep_empty = path, separator, skip, keep_empty
        _check_width(len(header))
        # A title in quotation marks can be one row of several lines.
        top = csv.reader(_lines(path), delimiter=separator)
        self._skipped_lines = max((top.line_num for _ in itertools.islice(top, skip)), default=0)
        memory.require(4 * formats.unpacked_size(path), "reading it")
        cells = self._parse(len(header))
        super().__init__(path, header, cells if keep_empty else _without_empty_rows(cells))

    @classmethod
    def under_header(cls, path: Path, wanted: Mapping[str, str]) -> "Delimited":
        names, found = set(map(folded, wanted.values())), []
        for separator in SEPARATORS:
            top = list(_top_rows(path, separator, names))
            if top and _is_header(top[-1], names):
                found.append((len(top), separator, top))
        if not found:
            first = next((line.strip() for line in _lines(path) if line.strip()), "")
            named = " and ".join(f"{name!r} ({setting})" for setting, name in wanted.items())
            raise InputError(
                f"no row near its top names the column{'s' * (len(wanted) > 1)} {named}, between commas, semicolons, "
                f"tabs or bars. It {f'starts with {first[:100]!r}' if first else 'is empty'}."
            )
        skip, separator, (*titles, header) = min(found)
        table = cls(path, separator, [name.strip() for name in header], skip)
        if whole := sum(_filled(title) >= max(2, _filled(header)) for title in titles):
            table.dropped.append(f"{whole:,} full rows above the header of {path.name} were left out.")
        return table

    @classmethod
    def headless(cls, path: Path, *, width: int = 1, keep_empty: bool = False) -> "Delimited":
        """The first row gives the separator and the number of columns. An empty file has `width` of them."""
        with formats.reading(path):
            first = next((line.strip("\r\n") for line in _lines(path) if line.strip()), "")
            separator = next((mark for mark in "\t;, " if mark in first), ",")
            width = len(next(csv.reader([first], delimiter=separator), [])) or width
            return cls(path, separator, [""] * width, 0, keep_empty=keep_empty)

    def row_in_file(self, row: int) -> int:
        return next(itertools.islice(self._data_rows(), row, None), (self._skip + row + 1,))[0]

    def _data_rows(self, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """The slow way through the file, which only the search for a fault takes."""
        number, lines = self._skip, itertools.islice(_lines(self.path), self._skipped_lines, None)
        try:
            for cells in csv.reader(lines, delimiter=self.separator, strict=strict):
                number += 1
                if cells and (self._keep_empty or _filled(cells)):
                    yield number, cells
        except csv.Error as error:
            raise InputError(f"row {number + 1} has a quotation mark that is not closed ({error}).") from error

    def _parse(self, width: int) -> Any:
        import pyarrow.csv

        def skip_if_empty(row: Any) -> str:
            return "error" if row.text.replace(self.separator, "").strip() else "skip"

        names = [str(column) for column in range(width)]
        if next(self._data_rows(), None) is None:
            return pa.table(dict.fromkeys(names, pa.array([], pa.string())))
        try:
            with pa.input_stream(self.path, compression="gzip" if formats.is_gzip(self.path) else None) as file:
                cells = pyarrow.csv.read_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        use_threads=False, block_size=MAX_ROW_BYTES, skip_rows=self._skipped_lines, column_names=names
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.separator, newlines_in_values=True, invalid_row_handler=skip_if_empty
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                )
        except pa.ArrowInvalid:
            self._check_rows(width)
            raise
        # An open quotation mark in the last column would swallow the rows after it.
        if any(holds(chunk, b"\n") or holds(chunk, b"\r") for chunk in cells.column(width - 1).chunks):
            self._check_rows(width)
        return cells

    def _check_rows(self, width: int) -> None:
        for number, cells in self._data_rows(strict=True):
            if len(cells) != width:
                cause = f" A cell that holds {self.separator!r} needs quotation marks." if len(cells) > width else ""
                raise InputError(f"row {number} has {len(cells):,} cells, where the table has {width:,}.{cause}")


class Parquet(Table):
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            groups = [about.row_group(number) for number in range(about.num_row_groups)]
            _check_width(about.num_columns)
            stored = sum(group.total_byte_size for group in groups)
            size = max(stored, 4 * about.num_columns * max(about.num_rows, sum(group.num_rows for group in groups)))
            formats.check_size(size)
            memory.require(2 * size, "reading it")
            cells = file.read(use_threads=False)
        # Arrow's kernels trust offsets and UTF-8, which a damaged file can break.
        cells.validate(full=True)
        # pandas stores an index that counts evenly as a description, and not as a column.
        for index in (cells.schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict) and index["name"]:
                cells = cells.append_column(index["name"], [index["start"] + index["step"] * np.arange(len(cells))])
        super().__init__(path, [name.strip() for name in cells.column_names], cells)

    def row_in_file(self, row: int) -> int:
        return row + 1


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
    return ", ".join(repr(str(name)[:40]) for name in names[:most]) + more


def _lines(path: Path) -> Iterator[str]:
    try:
        with (gzip.open if formats.is_gzip(path) else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            while line := file.readline(MAX_ROW_BYTES):
                if len(line) == MAX_ROW_BYTES:
                    raise InputError(f"it has a row past the limit of {MAX_ROW_BYTES // 2**20} MiB.")
                yield line
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8 text. Save it again as CSV in UTF-8.") from error


def _top_rows(path: Path, separator: str, names: set[str]) -> Iterator[list[str]]:
    """Up to and with the header, if this separator finds one."""
    try:
        for row in itertools.islice(csv.reader(_lines(path), delimiter=separator), MAX_TITLE_ROWS + 1):
            yield row
            if _is_header(row, names):
                return
    except csv.Error:
        # Under the wrong separator, a wide row is one cell that is too long.
        return


def _is_header(row: list[str], names: set[str]) -> bool:
    return names <= set(map(folded, set(row)))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"it has {columns:,} columns, past the limit of {MAX_COLUMNS:,}.")


def _without_empty_rows(cells: Any) -> Any:
    empty = np.ones(cells.num_rows, bool)
    for column in cells.columns:
        empty &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy()
        if not empty.any():
            return cells
    return cells.filter(~empty)
