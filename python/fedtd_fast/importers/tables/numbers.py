"""The cells of a table as numbers. The whole file must agree on its decimal mark."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.data.sources import GAP_ADVICE
from fedtd_fast.errors import InputError
from fedtd_fast.importers.tables.table import Spreadsheet, holds

DecimalMark = Literal[".", ","] | None
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# Such a mark could separate thousands as well as decimals.
_IN_DOUBT = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_WHOLE = r"^\+?(-?\d{1,18})(\.0*)?$"
# Leading zeros are kept, and 1.000 may be a thousand.
_SPELT_WHOLE = re.compile(r"-?(0|[1-9]\d*)([.,](0{1,2}|0{4,}))?|-?\d(\.\d+)?[eE][-+]\d\d", re.ASCII)
_SPELLINGS = {"^true$": "1", "^false$": "0", "^\u2212": "-", r"^\+": ""}
# What programs and people write where a number is missing.
GAP = r"(?i)^(|na|n/a|n\.a\.|#n/a|#na|<na>|[-+]?nan|null|#null!|none|nil|missing|unknown|\\n|\?|\.|--?|\.[a-z])$"
_CELLS_PER_BLOCK = 2**21

Fault = Callable[[int, str], InputError]


def number_blocks(
    table: Spreadsheet, columns: list[int], decimal: DecimalMark, advice: str = "", gaps: bool | None = None
) -> Iterator[np.ndarray]:
    """float32 blocks of rows, at least one. `advice` follows the error for a cell that is no number.

    A gap becomes NaN if `gaps` is true. If it is false, the error names the setting that would fill it.
    """
    if not len(table) or not columns:
        yield np.zeros((len(table), len(columns)), np.float32)
        return
    marks, start = _Marks(decimal, table.separator), 0
    for batch in table.cells.select(columns).to_batches(max(1, _CELLS_PER_BLOCK // len(columns))):
        if not (rows := batch.num_rows):
            continue

        def fault(cell: int, problem: str, start: int = start, rows: int = rows) -> InputError:
            return table.error(start + cell % rows, columns[cell // rows], problem)

        if all(map(_is_numeric, batch.schema.types)):
            cells = pa.concat_arrays([column.cast(pa.float64(), safe=False) for column in batch.columns])
        else:
            texts = [column if column.type == pa.string() else column.cast(pa.string()) for column in batch.columns]
            cells = pc.utf8_trim_whitespace(pa.concat_arrays(texts).fill_null(""))
        yield finite_numbers(cells, fault, advice, marks, gaps).reshape(len(columns), rows).T
        start += rows
    marks.check_doubt()


def integers(table: Spreadsheet, column: int, limit: int | np.ndarray | None = None) -> np.ndarray:
    """A column of whole numbers. With a `limit`, for all rows or for each, they count from 0 to below it."""
    texts = table.text(column)
    if pc.all(pc.and_(pc.ascii_is_decimal(texts), pc.less(pc.binary_length(texts), 19))).as_py() is False:
        found = texts.dictionary_encode()
        texts = pa.array(map(plain, found.dictionary.to_pylist()), texts.type).take(found.indices)
        if (row := pc.index(pc.match_substring_regex(texts, _WHOLE), False).as_py()) >= 0:
            raise table.error(row, column, f"{texts[row].as_py()[:40]!r} is not a whole number of up to 18 digits.")
        texts = pc.replace_substring_regex(texts, _WHOLE, r"\1")
    numbers = texts.cast(pa.int64()).to_numpy()
    if limit is not None and len(wrong := np.flatnonzero((numbers < 0) | (numbers >= limit))):
        last = np.broadcast_to(limit, numbers.shape)[wrong[0]] - 1
        raise table.error(wrong[0], column, f"'{numbers[wrong[0]]}' is not a number from 0 to {last:,}.")
    return numbers


def plain(text: str) -> str:
    """A whole number as an integer is written: a column with a gap is saved as floats, so 1.0 is 1."""
    if not _SPELT_WHOLE.fullmatch(text):
        return text
    digits, _, exponent = text.lower().partition("e")
    if not exponent:
        return re.split("[.,]", text)[0]
    # 1.23e+03 may be what is left of 1234.
    is_exact = "." not in digits or len(digits.partition(".")[2]) >= int(exponent)
    return str(int(number)) if (number := float(text)).is_integer() and abs(number) <= 2**53 and is_exact else text


def finite_numbers(
    cells: Any, fault: Fault, advice: str = "", marks: "_Marks | None" = None, gaps: bool | None = None
) -> np.ndarray:
    """float32, from an Arrow array of texts or floats. `fault(i, problem)` is the error for cell i."""
    numbers = cells
    if cells.type != pa.float64():
        texts = pc.replace_substring(cells, ",", ".") if marks and holds(cells, b",") else cells
        try:
            numbers = texts.cast(pa.float64())
        except pa.ArrowInvalid:
            for spelling, meant in _SPELLINGS.items():
                texts = pc.replace_substring_regex(texts, f"(?i){spelling}", meant)
            numbers = pc.if_else(pc.match_substring_regex(texts, NUMBER), texts, None).cast(pa.float64())
    with np.errstate(over="ignore"):
        values = numbers.to_numpy(zero_copy_only=False).astype(np.float32)
    if len(wrong := np.flatnonzero(~np.isfinite(values))):
        is_gap = pc.match_substring_regex(cells.take(wrong).cast(pa.string()).fill_null(""), GAP)
        first = pc.index(is_gap, False).as_py() if gaps else 0
        if first >= 0:
            value = cells[cell := int(wrong[first])].as_py()
            empty = value in ("", None)
            problem = "the cell is empty" if empty else f"{str(value)[:40]!r} is not a finite float32 number"
            raise fault(cell, f"{problem}.{GAP_ADVICE if gaps is False and is_gap[first].as_py() else advice}")
        if numbers is not cells:
            # Stata's . is no decimal point.
            cells = pc.if_else(np.isnan(values), "", cells)
    if marks and numbers is not cells:
        marks.see(cells, fault)
    return values


class _Marks:
    """Follows the decimal marks in a file. `1,234` is a decimal only beside a number such as `1,5`."""

    def __init__(self, stated: DecimalMark, separator: str) -> None:
        self._mark: str | None = stated
        self._reason = f"data.decimal is {stated!r}"
        self._certain = stated is not None
        self._separator = separator
        self._doubt: Callable[[], InputError] | None = None

    def see(self, cells: Any, fault: Fault) -> None:
        for mark in filter(lambda mark: holds(cells, mark.encode()), ".,"):
            marked = pc.match_substring(cells, mark)
            if (first := pc.index(marked, True).as_py()) >= 0:
                self._note(mark, cells[first].as_py(), first, fault)
                # Only where semicolons separate cells do points separate thousands.
                self._certain = self._certain or (mark == "." and self._separator != ";")
                if not self._certain:
                    self._certain = not pc.all(pc.match_substring_regex(cells.filter(marked), _IN_DOUBT)).as_py()

    def _note(self, mark: str, value: str, cell: int, fault: Fault) -> None:
        if self._mark is None:
            self._mark, self._reason = mark, f"the file also holds {value[:40]!r}"
            problem = f"in {value!r}, {mark!r} could mark decimals or thousands. For decimals, set data.decimal={mark}"
            self._doubt = lambda: fault(cell, f"{problem} and otherwise remove it.")
        elif mark != self._mark:
            advice = "Use one decimal mark, and nothing between thousands."
            raise fault(cell, f"{value[:40]!r} has {mark!r}, but {self._reason}. {advice}")

    def check_doubt(self) -> None:
        if self._doubt and not self._certain:
            raise self._doubt()


def _is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))
