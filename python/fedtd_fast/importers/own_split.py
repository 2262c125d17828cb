"""Finds the split that a user's data bring: in arrays, in a table's columns, or in files beside the data."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.data.splits import TEST, Choice
from fedtd_fast.errors import InputError
from fedtd_fast.importers import bookkeeping, folders, formats, table_names
from fedtd_fast.importers.bookkeeping import SPLIT_WORDS, part_of
from fedtd_fast.importers.labels import in_order, places_of
from fedtd_fast.importers.tables import Delimited, Header, NoHeader, Spreadsheet, is_text, open_table
from fedtd_fast.importers.tables.numbers import number_blocks
from fedtd_fast.settings import Index

WAY_OUT = " To draw a split at random instead, set data.split=random."
Fault = Callable[[int, str], InputError]


@dataclass(frozen=True, eq=False)
class Given:
    """Each item's role, or None for no split. `used` holds the names, columns or paths that gave it."""

    roles: np.ndarray | None = None
    used: tuple[Any, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass
class OwnSplit:
    split: Choice = field(default=None, kw_only=True)
    """Unset, the split that is `given` with the data, if there is one. `random` draws one by the shares instead."""
    split_column: str = "split"
    """The column, array or attribute that says `train`, `validation`, `test` or nothing. Masks are found too."""
    split_number: Index = 0
    """Which of several given splits, counted from 0."""
    needs_labels: bool = field(default=True, init=False)
    for_training: bool = field(default=True, init=False)

    @property
    def seeks_split(self) -> bool:
        return self.split != "random" and self.needs_labels

    def split_of_arrays(self, names: Iterable[str], get: Callable[[str], np.ndarray], count: int) -> Given:
        if not self.seeks_split:
            return Given()
        names = list(names)
        if name := next((name for name in names if name.casefold() == self.split_column.casefold()), None):
            if (words := get(name)).size != count:
                raise InputError(
                    f"{name} must have one value for each of {count:,} items, not {words.size:,}.{WAY_OUT}"
                )
            return Given(of_words(words.ravel().tolist()), (name,))
        if self.split_column != OwnSplit.split_column:
            raise InputError(f"it has nothing named {self.split_column!r} (data.split_column).")
        return self._of_masks({name: get(name) for name in _masks_among(names)}, count)

    def split_of_table(self, table: Spreadsheet, free: list[int]) -> Given:
        """`free` are the columns that have no other use."""
        if not self.seeks_split:
            return Given()
        if (column := self._column_of_words(table, free)) is not None:
            return Given(
                of_words(table.text(column), lambda row, problem: table.error(row, column, problem)), (column,)
            )
        flags = {table.header[column]: column for column in free if bookkeeping.is_mask(table, column)}
        columns = {name: flags[name] for name in _masks_among(list(flags))}
        values = np.concatenate(list(number_blocks(table, list(columns.values()), None, gaps=True))) == 1
        with formats.reading(table.path):
            given = self._of_masks(dict(zip(columns, values.T, strict=True)), len(table))
        return replace(given, used=tuple(columns.values()))

    def split_in_folder(self, folder: Path, count: int, ids: Any = None) -> Given:
        """From `split/NAME/train.csv.gz` as in OGB, `*split*.npz` as in Geom-GCN, `split.csv`, or `train.txt`.

        Items go by their `ids` if there are any, and otherwise by their numbers from 0.
        """
        if not self.seeks_split or not folder.is_dir():
            return Given()
        inside = folders.visible(folder)
        named = [path for path in inside if re.search(r"(^|_)splits?(_|$)", bookkeeping.words(path.name))]
        named = [path for path in named if not table_names.edge_tables([path])]
        choices = [path for path in named if path.suffix.lower() == ".npz" or table_names.is_table(path)]
        for parent in filter(Path.is_dir, named):
            choices += [path for path in folders.visible(parent) if path.is_dir() or path.suffix == ".npz"] or [parent]
        if not choices:
            return self._split_in_lists(inside, count, ids)
        chosen, notes = self._picked(sorted(choices, key=lambda path: in_order(path.name)))
        only = OwnSplit(split=self.split, split_number=self.split_number * (len(choices) == 1))
        with formats.reading(chosen):
            given = only._split_at(chosen, count, ids)
        return given if given.roles is None else Given(given.roles, tuple(named), (*notes, *given.notes))

    def _split_at(self, path: Path, count: int, ids: Any) -> Given:
        if path.is_dir():
            return self._split_in_lists(folders.visible(path), count, ids)
        if path.suffix.lower() == ".npz":
            with formats.Npz(path) as arrays:
                return self.split_of_arrays(arrays.names(), arrays.value, count)
        try:
            table = open_table(path, Header([[name] for name in ("split", *table_names.ID_NAMES, "train_mask")], ""))
        except NoHeader:
            table = open_table(path, None)
        given = self.split_of_table(table, list(range(len(table.header))))
        others = [column for column in range(len(table.header)) if column not in given.used]
        if given.roles is None and table_names.exactly([path], "split"):
            raise InputError(f"no column of it says train, validation or test.{WAY_OUT}")
        if given.roles is None or (not others and len(table) == count):
            return given
        if not others:
            raise InputError(f"it has {len(table):,} rows for {count:,} items, and no ids.{WAY_OUT}")
        roles, column = np.zeros(count, np.uint8), table.first_of(table_names.ID_NAMES)
        roles[places := _places(table, others[0] if column is None else column, count, ids)] = given.roles
        if (differs := roles[places] != given.roles).any():
            raise table.error(int(differs.argmax()), others[0], f"a later row gives this item another part.{WAY_OUT}")
        return replace(given, roles=roles)

    def _split_in_lists(self, paths: list[Path], count: int, ids: Any) -> Given:
        files = {path.name.partition(".")[0]: path for path in paths if path.is_file()}
        lists = {name: _listed_in(files[name], count, ids) for name in _masks_among(list(files))}
        given = self._of_masks({name: items for name, items in lists.items() if items is not None}, count)
        return replace(given, used=tuple(files[name] for name in given.used))

    def _column_of_words(self, table: Spreadsheet, free: list[int]) -> int | None:
        if self.split_column != OwnSplit.split_column:
            return table.column(self.split_column, "data.split_column")
        # A measurement can have that name too.
        if (usual := table.find(self.split_column)) in free and bookkeeping.has_few_values(table, usual):
            return usual
        return next((column for column in free if bookkeeping.names_both_sides(table, column)), None)

    def _of_masks(self, masks: Mapping[str, np.ndarray], count: int) -> Given:
        """A mask has a flag for each item, or lists items' numbers. Several splits lie in its rows or columns."""
        by_role: dict[Any, list[tuple[str, np.ndarray]]] = defaultdict(list)
        for name in sorted(masks, key=in_order):
            mask = masks[name].T if len(masks[name].shape) == 2 and len(masks[name]) == count else masks[name]
            rows = mask if mask.ndim == 2 and 1 not in mask.shape else [mask.ravel()]
            by_role[part_of(name)] += [(name, row) for row in rows]
        if not by_role:
            return Given()
        roles, notes = np.zeros(count, np.uint8), self._picked(max(by_role.values(), key=len))[1]
        for role, choices in by_role.items():
            # As in WikiCS, all splits may share one test mask.
            name, mask = choices[0] if len(choices) == 1 else self._picked(choices)[0]
            chosen = _chosen(name, mask, count)
            if len(twice := chosen[roles[chosen] != Role.UNUSED]):
                raise InputError(
                    f"item {twice[0]:,}, counted from 0, is in {name} and in another part of the split too.{WAY_OUT}"
                )
            roles[chosen] = role
        return Given(roles, tuple(masks), notes)

    def _picked(self, choices: list[Any]) -> tuple[Any, tuple[str, ...]]:
        if len(choices) == 1 and isinstance(choices[0], Path):
            return choices[0], ()
        if self.split_number >= len(choices):
            raise InputError(f"data.split_number is {self.split_number}, but the splits are 0 to {len(choices) - 1}.")
        note = f"Of the data's {len(choices)} splits, number {self.split_number} is used (data.split_number)."
        return choices[self.split_number], (note,) * (len(choices) > 1)


def of_words(words: Any, fault: Fault | None = None) -> np.ndarray:
    """From a list or an Arrow array. `fault(i, problem)` is the error for item i."""
    texts = (pa.array(map(str, words), pa.string()) if isinstance(words, list) else words).dictionary_encode()
    found, places = texts.dictionary.to_pylist(), texts.indices.to_numpy()
    roles = [SPLIT_WORDS.get(word.strip().casefold()) for word in found]
    if None in roles:
        item, word = int((places == roles.index(None)).argmax()), found[roles.index(None)]
        problem = f"a split is train, validation, test or empty, but got {word[:40]!r}.{WAY_OUT}"
        raise fault(item, problem) if fault else InputError(f"item {item:,}, counted from 0: {problem}")
    return np.array(roles, np.uint8)[places]


def _masks_among(names: list[str]) -> list[str]:
    """A lone `test` or `training` could be anything, such as a medical test."""
    masks = [name for name in names if part_of(name)]
    is_split = {Role.TRAIN, TEST} <= set(map(part_of, masks)) or any(name.lower() not in SPLIT_WORDS for name in masks)
    return masks if is_split else []


def _chosen(name: str, mask: np.ndarray, count: int) -> np.ndarray:
    if mask.dtype.kind in "biuf" and mask.size == count and np.isin(mask, (0, 1)).all():
        return np.flatnonzero(mask)
    if (mask.dtype.kind in "iuf" and np.isin(mask, np.arange(count)).all()) and len(np.unique(mask)) == mask.size:
        return mask.astype(np.int64)
    raise InputError(
        f"{name} must have a flag for each of the {count:,} items, or list distinct ones' numbers.{WAY_OUT}"
    )


def _listed_in(path: Path, count: int, ids: Any) -> np.ndarray | None:
    """A file's flags or items. None if it holds something else, such as the edges of a split of links."""
    with formats.reading(path):
        if path.suffix.lower() == ".npy":
            values = formats.read_npy(path)
            if ids is None or values.ndim != 1 or len(values) == count:
                return values
            table = Spreadsheet(path, ["id"], pa.table({"id": values}))
        elif table_names.is_table(path):
            numbers = _list_of_numbers(path) if ids is None and is_text(path) else None
            table = open_table(path, None) if numbers is None else numbers
            if _starts_with_header(table):
                table.use_first_row_as_header()
        else:
            return None
        named = [column for column in range(len(table.header)) if column not in table.unnamed()]
        if (column := named[0] if len(named) == 1 else table.first_of(table_names.ID_NAMES)) is None:
            return None
        if len(table) == count and bookkeeping.are_flags(table, column):
            return np.concatenate(list(number_blocks(table, [column], None))).ravel()
        return _places(table, column, count, ids)


def _list_of_numbers(path: Path) -> Spreadsheet | None:
    """Under any title. Of several columns, only a header can say which lists the items."""
    table = Delimited.of_numbers(path)
    return table.numbered() if len(table.header) == 1 else None


def _starts_with_header(table: Spreadsheet) -> bool:
    names = ("", "idx", "index", "mask", *table_names.ID_NAMES)
    cells = [str(cell).strip().lower() for cell in table.row(0)] if len(table) and table.header[0] == "1" else []
    return any(cell in names or (part_of(cell) and cell not in SPLIT_WORDS) for cell in cells)


def _places(table: Spreadsheet, column: int, count: int, ids: Any) -> np.ndarray:
    texts = table.text(column)
    places = places_of(texts, pa.array(np.arange(count)).cast(texts.type) if ids is None else ids)
    if places.min(initial=0) < 0:
        row = int(places.argmin())
        raise table.error(row, column, f"{texts[row].as_py()[:40]!r} is none of the data's items.{WAY_OUT}")
    return places
