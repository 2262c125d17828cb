"""Which rows of a table are nodes or samples: not its summaries, and not its repeats."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.importers import formats
from fedtd_fast.importers.labels import ENOUGH_LABELS
from fedtd_fast.importers.tables import Spreadsheet
from fedtd_fast.importers.tables.numbers import NUMBER
from fedtd_fast.importers.tables.text import Encoding

NO_HEADER = " If it has no header, set data.header=false, and data.label_column to a column's number, counted from 1."
MOST_SUMMARIES = 12
_SUMMARY = re.compile(r"(grand |sub-?|overall |column )?(totals?|sums?|averages?|avg|means?|median)")
# These are also people and words, so they count only beside one of those.
_STATISTIC = re.compile(r"(min|max)(imum)?|count|n|std|sd|st\.? ?dev|std\.? dev|standard deviation|variance|\d\d%")


@dataclass
class TextRows:
    encoding: Encoding = "utf-8"
    """The files' encoding, such as `cp1252` or `utf-16`. It is never guessed."""
    repeated_rows: Literal["refuse", "drop", "first", "last"] = "refuse"
    """`drop` for copies of a node's row, and `first` or `last` where they differ. A plain table keeps its repeats
    unless this is changed."""

    def distinct_ids(self, table: Spreadsheet, column: int) -> Any:
        """Leaves repeats out of the table, if the setting allows."""
        if not len(table):
            raise formats.unreadable(table.path, "it has no nodes.")
        self.leave_out_repeats(table, column)
        return table.text(column)

    def leave_out_repeats(self, table: Spreadsheet, column: int | None) -> None:
        """Rows repeat if they have one id or, with no `column` of ids, are the same throughout."""
        first = _first_alike(table) if column is None else _first_of(_codes(table.filled_text(column)))
        if not (repeats := first != np.arange(len(table))).any():
            return
        if column is not None and self.repeated_rows in ("refuse", "drop"):
            differing = repeats & (_first_alike(table) != first)
            if self.repeated_rows == "refuse" or differing.any():
                row = int((differing if differing.any() else repeats).argmax())
                advice = "first or last, to say which to keep" if differing.any() else "drop"
                raise table.error(
                    row,
                    column,
                    f"the node {table.text(column)[row].as_py()[:40]!r} is repeated from row "
                    f"{table.row_in_file(first[row])}{', with other values' * bool(differing.any())}. "
                    f"Set data.repeated_rows to {advice}.",
                )
        if self.repeated_rows == "last":
            repeats = (_first_of(first[::-1]) != np.arange(len(table)))[::-1]
        table.leave_out(repeats, "for repeating another row (data.repeated_rows)")


def leave_out_summaries(table: Spreadsheet, ids: int | None, labels: int | None) -> None:
    """A spreadsheet's last rows of totals or averages would pass for more nodes or samples."""
    columns = [column for column in dict.fromkeys((0, ids, labels)) if column is not None]
    columns = [column for column in columns if table.cells.column(column).type == pa.string()]
    found: list[tuple[int, int, str]] = []
    for row in range(len(table) - 1, max(0, len(table) - 1 - MOST_SUMMARIES), -1):
        cells = ((row, at, table.cells.column(at)[row].as_py() or "") for at in columns)
        cells = ((row, at, cell.strip(":. ").casefold()) for row, at, cell in cells)
        named = (cell for cell in cells if _SUMMARY.fullmatch(cell[2]) or _STATISTIC.fullmatch(cell[2]))
        if (cell := next((cell for cell in named if _is_alone(table, row, cell[1])), None)) is None:
            break
        found.append(cell)
    if not any(_SUMMARY.fullmatch(word) for *_, word in found):
        last = np.arange(len(table)) == len(table) - 1
        if labels is not None and _ends_in_a_fraction(table, labels):
            table.leave_out(last, "for being an average of the labels")
        elif len(table) > 1 and all(at is not None and not table.text(at)[-1].as_py() for at in (ids, labels)):
            table.leave_out(last, "for coming last, with no id and no label")
        return
    summaries = np.zeros(len(table), bool)
    for row, column, word in found:
        among_numbers = re.match(NUMBER, table.text(column)[0].as_py())
        unlabelled = labels is not None and (not table.text(labels)[row].as_py() or _is_alone(table, row, labels))
        summaries[row] = bool(among_numbers or unlabelled)
        if not summaries[row] and _SUMMARY.fullmatch(word):
            raise table.error(row, column, f"{word!r} looks like a row of totals. Remove it or, if not, move it up.")
    table.leave_out(summaries, "for being totals or averages")


def _ends_in_a_fraction(table: Spreadsheet, column: int) -> bool:
    """Whether the last value is a fraction, under many that are all whole."""
    texts = table.text(column)
    if len(texts) < ENOUGH_LABELS or not re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", texts[-1].as_py()):
        return False
    return bool(pc.all(pc.match_substring_regex(texts[:-1], r"^(-?\d+([.,]0+)?)?$")).as_py())


def _is_alone(table: Spreadsheet, row: int, column: int) -> bool:
    texts = table.text(column)
    return bool(pc.sum(pc.equal(texts, texts[row])).as_py() == 1)


def _codes(texts: Any) -> np.ndarray:
    return np.asarray(texts.dictionary_encode().indices.to_numpy(), np.int64)


def _first_of(codes: np.ndarray) -> np.ndarray:
    """For each row, the first with its code. Codes are less than the number of rows."""
    first = np.full(len(codes), len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    return first[codes]


def _first_alike(table: Spreadsheet) -> np.ndarray:
    """For each row, the first that is the same in all but its row number."""
    first = np.zeros(len(table), np.int64)
    for column in sorted(set(range(len(table.header))) - set(table.unnamed())):
        nested = table.is_nested(column)
        texts = pa.array(map(repr, table.cells.column(column).to_pylist())) if nested else table.text(column)
        first = _first_of(np.unique(first * len(table) + _codes(texts), return_inverse=True)[1])
    return first
