"""Columns that only keep a table in order. As features, they can give away the label of a sorted table."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.data import splits
from fedtd_fast.importers.tables import Table
from fedtd_fast.importers.tables.numbers import NUMBER

# In fewer rows, a measurement could count up by chance.
ENOUGH_ROWS = 20
LONG_TEXT = 1000
_WHOLE = r"^\d{1,18}([.,]0{1,2})?$"
_VALUE = r"^[-+.,\deE]+$|^(?i:true|false|nan?)$"
_ROW_NUMBER = re.compile(r"#|id|uid|uuid|guid|index|idx|level_0|row|rowid|(row|line)_(id|index|no|num|number)")
_ID = re.compile(
    r"(.*_)?(ids|idx|key|no|nr|number)|id_.*|.*id|x"
    r"|node|label|name|serial|record|sample|subject|patient|obs|observation|instance|item|entry"
)
_TITLE = re.compile(r"(.*_)?(label|name|title|text|description|comments?|remarks?|notes?|url|email|id)|username")
_SPLIT = re.compile(rf"(is_|in_|mask_)?({'|'.join(filter(None, splits.WORDS))})(_masks?|_set)?(_?\d+)?")
# Gephi saves these together. Its colours usually show the classes.
_DRAWING = {"r", "g", "b", "x", "y", "size"}
_FOLD = re.compile(r"split|(cv_|k_?)?fold")


def words(name: str) -> str:
    """`PassengerId` and `Passenger ID` as `passenger_id`."""
    return re.sub(r"[\s._-]+", "_", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def bookkeeping(table: Table, columns: Iterable[int]) -> dict[str, list[int]]:
    """Those of the columns that are no features, by what they are."""
    found, top = defaultdict(list), table.cells.slice(0, ENOUGH_ROWS)
    is_drawn = _DRAWING.issubset(table.header)
    for column in columns if len(table) else ():
        if is_drawn and table.header[column] in _DRAWING:
            found["part of a drawing"].append(column)
        elif not table.is_nested(column) and (kind := _kind(table, column, top.column(column).to_pylist())):
            found[kind].append(column)
    return found


def _kind(table: Table, column: int, top: list[Any]) -> str | None:
    """The name and the first rows clear nearly every column, so that few are read whole."""
    name = words(table.header[column])
    first = {"" if value is None or value != value else str(value).strip().lower() for value in top}
    if first == {""} and table.is_blank(column):
        return "empty"
    if first <= splits.WORDS.keys() and _is_split(_values(table, column, 20)):
        return "a split"
    if _SPLIT.fullmatch(name) and _values(table, column, 6) <= {"", "0", "1", "0.0", "1.0", "true", "false"}:
        return "a split"
    if _FOLD.fullmatch(name) and _share(table.text(column), r"^-?\d\d?$") == 1:
        return "a split"
    if _ROW_NUMBER.fullmatch(name) and _share(table.text(column), _WHOLE) == 1:
        return "row numbers or ids"
    if len(first) == ENOUGH_ROWS and all(re.match(_WHOLE, value) for value in first) and _counts_rows(table, column):
        return "row numbers or ids"
    # In Gephi's files and in GML, a node's name. It may well be a number.
    if name == "label" and len(pc.unique(table.text(column))) == len(table):
        return "names or free text"
    if _TITLE.fullmatch(name) or not any(re.match(NUMBER, value) for value in first):
        texts = table.text(column)
        is_long = pc.max(pc.binary_length(texts)).as_py() > LONG_TEXT
        if (is_long or _TITLE.fullmatch(name)) and _share(texts.filter(pc.not_equal(texts, "")), _VALUE) < 0.5:
            return "names or free text"
    return "row numbers or ids" if _ID.fullmatch(name) and _is_id(table.text(column), name) else None


def _values(table: Table, column: int, most: int) -> set[str]:
    return set(pc.unique(pc.utf8_lower(table.text(column)))[: most + 1].to_pylist())


def _is_split(values: set[str]) -> bool:
    return values <= splits.WORDS.keys() and any(splits.WORDS[value] for value in values)


def _share(texts: Any, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(texts, pattern)).as_py())


def _integers(texts: Any) -> np.ndarray | None:
    if _share(texts, _WHOLE) < 1:
        return None
    return pc.replace_substring_regex(texts, "[.,]0+$", "").cast(pa.int64()).to_numpy()


def _counts_rows(table: Table, column: int) -> bool:
    """From 0 or 1, in any order."""
    if (numbers := _integers(table.text(column))) is None or numbers.min() > 1:
        return False
    return bool(np.ptp(numbers) == len(numbers) - 1 == len(np.unique(numbers)) - 1)


def _is_id(texts: Any, name: str) -> bool:
    """Under a name that `acid` or a coordinate could have too, only numbers that rise from row to row are ids."""
    if len(texts) < ENOUGH_ROWS or len(pc.unique(texts)) < 0.9 * len(texts):
        return False
    numbers = _integers(texts)
    if name == "x" or (name.endswith("id") and not re.search("(^|_)(uu|gu|u|user|node|tx)?id$", name)):
        return numbers is not None and bool((np.diff(numbers) > 0).all())
    return numbers is not None or _share(texts, NUMBER) < 0.5
