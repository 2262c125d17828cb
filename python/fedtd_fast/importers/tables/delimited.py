"""Text with commas, semicolons, tabs, bars or spaces between its cells."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.tables.numbers import GAP, NUMBER
from fedtd_fast.importers.tables.table import MAX_TITLE_ROWS, Header, Spreadsheet, check_width, filled, folded, holds
from fedtd_fast.importers.tables.text import MAX_ROW_BYTES, Text

SEPARATORS = ",;\t| "
SNIFFED_LINES, SNIFFED_WIDTH = 120, 250
# Any run of blanks is one separator, and none at the ends of a line.
_SQUEEZED = (("\t", "\t", " "), ("  ", "  +", " "), ("\n ", "^ ", ""), (" \n", " $", ""), ("", r"\A ", ""))
# Python's limit is for the whole process, and is less than a long text needs.
csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class Delimited(Spreadsheet):
    def __init__(
        self,
        text: Text,
        separator: str,
        header: list[str],
        skip: int,
        *,
        keep_empty: bool = False,
        kept: list[int] | None = None,
    ) -> None:
        """The data start after `skip` rows. With `keep_empty`, only lines with nothing on them count as empty."""
        self._text, self.separator, self._skip = text, separator, skip
        check_width(width := len(header))
        # A title in quotation marks can be one row of several lines.
        top = csv.reader(text.lines(), delimiter=separator)
        self._skipped_lines = max((top.line_num for _ in itertools.islice(top, skip)), default=0)
        self._width, kept = width, list(range(width)) if kept is None else kept
        text.require_memory(4 * max(1, len(kept)) / width)
        super().__init__(text.path, [header[column] for column in kept], self._parse(kept))
        if not keep_empty:
            self.leave_out(_empty_rows(self.cells))

    @classmethod
    def under_header(cls, text: Text, header: Header) -> "Delimited":
        ranked = separators_of(text)
        # Spaces also stand between the words of a title or a comment, so they must be the likeliest.
        for separator in (ranked[0], *(other for other in ranked[1:] if other != " ")):
            tidy = _squeezed(text) if separator == " " else text
            if found := header.best(_rows(tidy, separator)):
                break
        else:
            first = text.first_line().strip()
            how = ", between commas, semicolons, tabs, bars or spaces"
            raise header.missing(text.path, first, how + ", in the encoding that data.encoding gives" * ("\0" in first))
        text, skip, (*titles, names) = tidy, len(found), found
        names = _fitted(names, text, separator, skip)
        kept = header.keep(list(map(folded, names))) if header.keep else None
        return cls(text, separator, names, skip, kept=kept).follow_header(titles)

    @classmethod
    def headless(cls, source: Path | Text, *, width: int = 1, keep_empty: bool = False) -> "Delimited":
        """The first row gives the number of columns. An empty file has `width` of them."""
        text = source if isinstance(source, Text) else Text(source)
        with formats.reading(text.path):
            # Excel's line that names the separator.
            if re.fullmatch("sep=.", text.first_line()):
                text = text.rewritten(("", r"\A\s*sep=.", ""))
            separator = separators_of(text)[0]
            # Tabs may only align two columns, or alternate with spaces.
            if separator == " " or (separator == "\t" and _is_aligned(text)):
                text, separator = _squeezed(text), " "
            width = len(next(csv.reader([text.first_line()], delimiter=separator), [])) or width
            table = cls(text, separator, [""] * width, 0, keep_empty=keep_empty)
        # A separator may end every line.
        if width > 1 and len(table) and table.is_blank(width - 1):
            table.cells = table.cells.remove_column(width - 1)
            table.rename(table.header[:-1])
        return table

    @classmethod
    def of_numbers(cls, path: Path, *, width: int = 1, keep_empty: bool = False) -> "Delimited":
        """As `headless`, but lines of words above the numbers are a title or a header, and are left out."""
        with formats.reading(path):
            if count := _title_lines(text := Text(path)):
                text = text.rewritten(("", rf"\A(.*\n){{{count}}}", "\n" * count))
        table = cls.headless(text, width=width, keep_empty=keep_empty)
        table.dropped += [f"The words above the numbers in {path.name} were left out."] * bool(count)
        return table

    def end_after(self, rows: int) -> None:
        """Leaves out any further rows, if they are all empty. A spreadsheet often saves some."""
        if len(self) > rows and _empty_rows(self.cells.slice(rows)).all():
            self.leave_out(np.arange(len(self)) >= rows)

    def row_in_file(self, row: int) -> int:
        parsed = (number for number, cells in self._data_rows() if len(cells) == self._width)
        place = super().row_in_file(row)
        return next(itertools.islice(parsed, place - 1, None), self._skip + place)

    def _data_rows(self, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """The slow way through the file, which only the search for a fault takes."""
        number, lines = self._skip, itertools.islice(self._text.lines(), self._skipped_lines, None)
        try:
            for cells in csv.reader(lines, delimiter=self.separator, strict=strict):
                number += 1
                if len(cells) == self._width or filled(cells):
                    yield number, cells
        except csv.Error as error:
            raise InputError(f"row {number + 1} has a quotation mark that is not closed ({error}).") from error

    def _parse(self, kept: list[int]) -> Any:
        import pyarrow.csv

        def skip_if_empty(row: Any) -> str:
            return "error" if row.text.replace(self.separator, "").strip() else "skip"

        names = [str(column) for column in range(self._width)]
        # The last column is always read, for the check below.
        types = dict.fromkeys((names[column] for column in (*kept, -1)), pa.string())
        if next(self._data_rows(), None) is None:
            return pa.table({names[column]: pa.array([], pa.string()) for column in kept})
        reading = {"block_size": MAX_ROW_BYTES, "skip_rows": self._skipped_lines, "encoding": self._text.encoding}
        try:
            with self._text.stream() as file:
                cells = pyarrow.csv.read_csv(
                    file,
                    pyarrow.csv.ReadOptions(use_threads=False, column_names=names, **reading),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.separator, newlines_in_values=True, invalid_row_handler=skip_if_empty
                    ),
                    pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
                )
        except (pa.ArrowInvalid, UnicodeError):
            self._check_rows()
            raise
        # An open quotation mark in the last column would swallow the rows after it.
        if any(holds(chunk, b"\n") or holds(chunk, b"\r") for chunk in cells.column(names[-1]).chunks):
            self._check_rows()
        return cells.select(range(len(kept)))

    def _check_rows(self) -> None:
        for number, cells in self._data_rows(strict=True):
            if len(cells) != self._width:
                long = len(cells) > self._width
                cause = f" A cell that holds {self.separator!r} needs quotation marks." if long else ""
                raise InputError(f"row {number} has {len(cells):,} cells, where the table has {self._width:,}.{cause}")


def separators_of(text: Text) -> list[str]:
    """All of `SEPARATORS`, the likeliest first, by CleverCSV's measure of how regular the rows and cells then are."""
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = {separator: SimpleDialect(separator, '"', "") for separator in SEPARATORS}
    scores = ConsistencyDetector(skip=False).compute_consistency_scores("\n".join(_top(text)), [*dialects.values()])
    return sorted(dialects, key=lambda separator: -(scores[dialects[separator]].Q or 0))


def _top(text: Text) -> list[str]:
    """Enough lines to outweigh a title. Comments are left out, and so is what quotation marks hold."""
    lines = (line for line in text.lines() if line.strip() and not line.startswith(("# ", "% ")))
    top = (re.sub('"[^"]*"?|\0', "a", line[:SNIFFED_WIDTH]).strip(" \r\n") for line in lines)
    return [re.sub("  +", " ", line) for line in itertools.islice(top, SNIFFED_LINES)]


def _title_lines(text: Text) -> int:
    """0 unless all the words at the top come before the first number, since labels may be words too."""

    def is_word(cell: str) -> bool:
        return not (re.match(NUMBER, cell) or re.match(GAP, cell) or cell.lower() in ("true", "false"))

    lines = itertools.islice(text.lines(), MAX_TITLE_ROWS + 1)
    top = [re.findall(rf'[^{SEPARATORS}"\s]+', line[:SNIFFED_WIDTH])[:1] for line in lines]
    count = next((at for at, first in enumerate(top) if first and not is_word(first[0])), 0)
    return count * (any(top[:count]) and not any(is_word(first[0]) for first in top[count:] if first))


def _is_aligned(text: Text) -> bool:
    top = _top(text)
    return len({line.count("\t") for line in top}) > 1 and len({len(line.split()) for line in top}) == 1


def _rows(text: Text, separator: str) -> Iterator[list[str]]:
    try:
        for row in csv.reader(text.lines(), delimiter=separator):
            yield [] if separator == " " and row[:1] in (["#"], ["%"]) else row
    except csv.Error:
        # Under the wrong separator, a quotation mark may never close.
        return


def _squeezed(text: Text) -> Text:
    return text.rewritten(*_SQUEEZED)


def _fitted(names: list[str], text: Text, separator: str, skip: int) -> list[str]:
    """The header, with a blank for what every row has more: R's row names, or the nothing after a last separator."""
    rows = list(itertools.islice(filter(filled, itertools.islice(_rows(text, separator), skip, None)), 20))
    if not rows or any(len(row) != len(names) + 1 for row in rows):
        return names
    if not any(row[-1].strip() for row in rows):
        return [*names, ""]
    # Between commas, the extra cell could as well come from a decimal comma.
    line = next((line for line in itertools.islice(text.lines(), skip, None) if line.strip()), "")
    is_named = len({row[0] for row in rows}) == len(rows) and (separator != "," or line.startswith('"'))
    return ["", *names] if is_named else names


def _empty_rows(cells: Any) -> np.ndarray:
    empty = np.ones(cells.num_rows, bool)
    for column in cells.columns:
        empty &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy()
        if not empty.any():
            break
    return empty
