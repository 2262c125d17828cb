"""What each column of a table of nodes or samples is for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.sources import GAP_ADVICE, sparse_rows
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.bookkeeping import bookkeeping
from fedtd_fast.importers.gaps import Gaps
from fedtd_fast.importers.labels import Coded, Labelling, Texts, refuse_unless_classes
from fedtd_fast.importers.own_split import Given, OwnSplit
from fedtd_fast.importers.tables import Spreadsheet, listed
from fedtd_fast.importers.tables.numbers import DecimalMark, number_blocks

ADVICE = " Features must be numbers. Name any other column in data.ignore_columns or data.category_columns."


@dataclass(frozen=True, eq=False)
class Block:
    """Some of the features. Those from an array have no `names`."""

    matrix: scipy.sparse.csr_array
    names: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Rows:
    """`labels` and `clients` are None without their column. `features` may have no columns."""

    labels: Coded | None
    clients: Coded | None
    features: Block
    split: Given


@dataclass
class Columns(OwnSplit, Gaps, Labelling):
    """Every column without another role is a feature, unless it only keeps the table in order."""

    label_column: str = "label"
    """The column of labels, which may be any text. An empty cell means no label."""
    client_column: str = "client"
    """The column that names each row's client, for `--partition natural`."""
    ignore_columns: Texts = ()
    """Columns to leave out, as in `born,city`."""
    category_columns: Texts = ()
    """Columns of text, which become one feature per value."""
    keep_columns: Texts = ()
    """Features that would be left out as bookkeeping."""
    decimal: DecimalMark = None
    """The decimal mark. It is needed only if all numbers with a mark look like `1,234`."""

    def check_named(self, tables: Sequence[Spreadsheet]) -> None:
        """Each column in a list must be in one of the tables, unless its name only comes with a saved model."""
        for setting in ("category_columns", *("ignore_columns", "keep_columns") * self.for_training):
            for name in getattr(self, setting):
                if all(table.find(name) is None for table in tables):
                    tables[0].column(name, f"data.{setting}")

    def rows_of(self, table: Spreadsheet, id_column: int | None = None) -> Rows:
        needs_labels, training = self.needs_labels, self.for_training
        label, client = (self.role(table, setting, training) for setting in ("label_column", "client_column"))
        if needs_labels:
            label = table.column(self.label_column, "data.label_column")
        named = client if training and client not in _found(table, self.ignore_columns) else None
        with formats.reading(table.path):
            labels = None if label is None else self.classes_of_texts(table.text(label))
            if labels and needs_labels:
                others = listed(name for column, name in enumerate(table.header) if name and column != label)
                advice = f" Name the classes in data.label_column. Its other columns: {others or 'none'}."
                refuse_unless_classes(labels, advice)
            clients = None if named is None else self.values_of_texts(table.filled_text(named), "clients")
        taken = {label, client, id_column}
        spoken_for = taken | _found(table, (*self.ignore_columns, *self.category_columns, *self.keep_columns))
        split = self.split_of_table(table, [column for column in range(len(table.header)) if column not in spoken_for])
        # A named column of the split is no feature, even where the split is not used.
        if self.split_column != OwnSplit.split_column:
            taken.add(table.find(self.split_column))
        return Rows(labels, clients, self.features_of(table, (*taken, *split.used)), split)

    def features_of(self, table: Spreadsheet, taken: Iterable[int | None]) -> Block:
        taken, ignored = set(taken), _found(table, self.ignore_columns)
        free = set(range(len(table.header))) - taken - ignored - set(table.unnamed())
        categories = _found(table, self.category_columns) & free
        dropped = list(table.dropped)
        if ignored:
            dropped.append(f"Left out of {table.path.name} by data.ignore_columns: {_names(table, ignored)}.")
        with formats.reading(table.path):
            if unnamed := [at + 1 for at in set(table.unnamed()) - ignored - taken if not table.is_blank(at)]:
                dropped.append(
                    f"Left out of {table.path.name} for having no name: column {str(sorted(unnamed))[1:-1]}."
                )
            for kind, columns in bookkeeping(
                table, sorted(free - categories - _found(table, self.keep_columns))
            ).items():
                free -= set(columns)
                way_back = "" if kind == "empty" else " To use such a column, name it in data.keep_columns."
                dropped.append(f"Left out of {table.path.name} for being {kind}: {_names(table, columns)}.{way_back}")
            parts = [
                *self._numbers(table, sorted(free - categories)),
                *(self._one_hot(table, column) for column in sorted(categories)),
            ]
        matrix = scipy.sparse.hstack([part.matrix for part in parts], "csr") if len(parts) > 1 else parts[0].matrix
        return Block(matrix, tuple(name for part in parts for name in part.names), tuple(dropped))

    def role(self, table: Spreadsheet, setting: str, training: bool) -> int | None:
        """A column that the user has named must be there, unless the name only comes with a saved model."""
        name, usual = getattr(self, setting), getattr(type(self), setting)
        if name == usual or (not training and table.find(name) is None):
            return table.find(usual)
        return table.column(name, f"data.{setting}")

    def _numbers(self, table: Spreadsheet, columns: list[int]) -> Iterator[Block]:
        for column in columns:
            table.find(table.header[column])
        vectors = list(filter(table.is_nested, columns))
        plain = sorted(set(columns) - set(vectors))
        matrix = sparse_numbers(table, plain, self.decimal, ADVICE, self.keeps_gaps)
        yield Block(matrix, tuple(table.header[column] for column in plain))
        for column in vectors:
            matrix = _vectors(table, column, self.keeps_gaps)
            yield Block(matrix, tuple(f"{table.header[column]}[{place}]" for place in range(matrix.shape[1])))

    def _one_hot(self, table: Spreadsheet, column: int) -> Block:
        coded = self.values_of_texts(table.text(column), f"values of {table.header[column]!r}", among_words=True)
        rows = np.flatnonzero(coded.numbers != UNLABELLED)
        entries = np.ones(len(rows), np.float32), (rows, coded.numbers[rows])
        matrix = scipy.sparse.csr_array(entries, shape=(len(table), len(coded.names)))
        return Block(matrix, tuple(f"{table.header[column]}={name}" for name in coded.names))


def sparse_numbers(
    table: Spreadsheet, columns: list[int], decimal: DecimalMark, advice: str = "", gaps: bool | None = None
) -> scipy.sparse.csr_array:
    blocks = [sparse_rows(block) for block in number_blocks(table, columns, decimal, advice, gaps)]
    return scipy.sparse.vstack(blocks, "csr") if len(blocks) > 1 else blocks[0]


def _found(table: Spreadsheet, names: Iterable[str]) -> set[int]:
    return {column for column in map(table.find, names) if column is not None}


def _names(table: Spreadsheet, columns: Iterable[int]) -> str:
    return listed((table.header[column] for column in sorted(columns)), 30)


def _vectors(table: Spreadsheet, column: int, keeps_gaps: bool) -> scipy.sparse.csr_array:
    """A column that holds a list of numbers in each row, such as an embedding."""
    lists = table.cells.column(column)
    inner = getattr(lists.type, "value_type", pa.null())
    if not (pa.types.is_floating(inner) or pa.types.is_integer(inner)):
        raise InputError(f"the column {table.header[column]!r} holds {lists.type}.{ADVICE}")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    width = lengths[(present := lengths > 0).argmax()] if len(lengths) else 0
    if len(uneven := np.flatnonzero((lengths != width) & (present | (not keeps_gaps)))):
        advice = "" if present[uneven[0]] else GAP_ADVICE
        raise table.error(uneven[0], column, f"its list has {lengths[uneven[0]]:,} numbers, not {width:,}.{advice}")
    formats.require_memory(16 * len(lengths) * int(width))
    values = np.full((len(lengths), width), np.nan, np.float32)
    with np.errstate(over="ignore"):
        values[present] = pc.list_flatten(lists).to_numpy().reshape(present.sum(), width)
    if (wrong := (np.isinf(values) if keeps_gaps else ~np.isfinite(values)).any(1)).any():
        advice = "" if np.isinf(values[wrong.argmax()]).any() else GAP_ADVICE
        raise table.error(
            int(wrong.argmax()), column, f"its list holds a value that is not a finite float32 number.{advice}"
        )
    return sparse_rows(values)
