"""Columns that only keep a table in order. As features, they can give away the label of a sorted table."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.data.splits import TEST
from fedtd_fast.importers.tables import Spreadsheet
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
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), Role.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Role.VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("", "none", "unused"), Role.UNUSED),
}
_MASK = re.compile(
    rf"(?:is_|in_|mask_|idx_|index_)?({'|'.join(filter(None, SPLIT_WORDS))})"
    r"(_?(masks?|set|idx|index|indices|ids?|nodes))?(_?\d+)?"
)
# Gephi saves these together. Its colours usually show the classes.
_DRAWING = {"r", "g", "b", "x", "y", "size"}
_FOLD = re.compile(r"split|(cv_|k_?)?fold")


def words(name: str) -> str:
    """`PassengerId` and `Passenger ID` as `passenger_id`."""
    return re.sub(r"[\s._-]+", "_", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def part_of(name: str) -> int | None:
    """The role that a name such as `train_mask`, `idx_val` or `isTest` stands for."""
    return SPLIT_WORDS[match[1]] if (match := _MASK.fullmatch(words(name))) else None


def is_mask(table: Spreadsheet, column: int) -> bool:
    return bool(part_of(table.header[column])) and are_flags(table, column)


def are_flags(table: Spreadsheet, column: int) -> bool:
    return not table.is_nested(column) and _values(table, column, 7) <= {"", "0", "1", "0.0", "1.0", "true", "false"}


def has_few_values(table: Spreadsheet, column: int) -> bool:
    return not table.is_nested(column) and not table.is_blank(column) and len(_values(table, column, 10)) <= 10


def names_both_sides(table: Spreadsheet, column: int) -> bool:
    """Whether a column holds only the words of a split, for training and for another part."""
    first = table.cells.column(column)[0].as_py() if len(table) and not table.is_nested(column) else 0
    if not isinstance(first, str | None) or (first or "").strip().lower() not in SPLIT_WORDS:
        return False
    roles = {SPLIT_WORDS.get(value) for value in _values(table, column, 20)} - {Role.UNUSED}
    return None not in roles and Role.TRAIN in roles and len(roles) > 1


def bookkeeping(table: Spreadsheet, columns: Iterable[int]) -> dict[str, list[int]]:
    """Those of the columns that are no features, by what they are."""
    found, top = defaultdict(list), table.cells.slice(0, ENOUGH_ROWS)
    is_drawn = _DRAWING.issubset(table.header)
    for column in columns if len(table) else ():
        if is_drawn and table.header[column] in _DRAWING:
            found["part of a drawing"].append(column)
        elif not table.is_nested(column) and (kind := _kind(table, column, top.column(column).to_pylist())):
            found[kind].append(column)
    return found


def _kind(table: Spreadsheet, column: int, top: list[Any]) -> str | None:
    """The name and the first rows clear nearly every column, so that few are read whole."""
    name = words(table.header[column])
    first = {"" if value is None or value != value else str(value).strip().lower() for value in top}
    if first == {""} and table.is_blank(column):
        return "empty"
    if first <= SPLIT_WORDS.keys() and _is_split(_values(table, column, 20)):
        return "a split"
    if is_mask(table, column):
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


def _values(table: Spreadsheet, column: int, most: int) -> set[str]:
    return set(pc.unique(pc.utf8_lower(table.text(column)))[: most + 1].to_pylist())


def _is_split(values: set[str]) -> bool:
    return values <= SPLIT_WORDS.keys() and any(SPLIT_WORDS[value] for value in values)


def _share(texts: Any, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(texts, pattern)).as_py())


def _integers(texts: Any) -> np.ndarray | None:
    if _share(texts, _WHOLE) < 1:
        return None
    return pc.replace_substring_regex(texts, "[.,]0+$", "").cast(pa.int64()).to_numpy()


def _counts_rows(table: Spreadsheet, column: int) -> bool:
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
