"""What each column of a table of nodes or samples is for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from fedtd_fast.data import formats
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.own.labels import Coded, Labelling, Texts
from fedtd_fast.data.own.numbers import DecimalMark, number_blocks
from fedtd_fast.data.own.table_file import Table, listed
from fedtd_fast.errors import InputError

ADVICE = " Features must be numbers. Name any other column in data.ignore_columns or data.category_columns."
TOTALS = ("total", "totals", "grand total", "sum")


@dataclass
class Roles(Labelling):
    label_column: str = "label"
    client_column: str = "client"
    ignore_columns: Texts = ()


@dataclass(frozen=True, eq=False)
class Rows:
    """`labels` and `clients` are None without their column. `features` may have no columns."""

    labels: Coded | None
    clients: Coded | None
    features: scipy.sparse.csr_array
    feature_names: tuple[str, ...]
    dropped: tuple[str, ...]


@dataclass
class Columns(Roles):
    """Every column without another role is a feature."""

    id_column: str = "id"
    category_columns: Texts = ()
    decimal: DecimalMark = None

    def rows_of(self, table: Table, *, needs_labels: bool = True) -> Rows:
        _refuse_totals(table)
        present = [name for name in self.ignore_columns if needs_labels or table.find(name) is not None]
        ignored = {table.column(name, "data.ignore_columns") for name in present}
        label, client = (self._role(table, setting, needs_labels) for setting in ("label_column", "client_column"))
        if needs_labels:
            label = table.column(self.label_column, "data.label_column")
        taken = {label, client, self._role(table, "id_column", True), *ignored, *table.unnamed()}
        client = client if needs_labels and client not in ignored else None
        categories = {table.column(name, "data.category_columns") for name in self.category_columns} - taken
        numeric = [column for column in range(len(table.header)) if column not in taken and column not in categories]

        dropped = list(table.dropped)
        if ignored:
            names = listed(table.header[column] for column in sorted(ignored))
            dropped.append(f"Left out of {table.path.name} by data.ignore_columns: {names}.")
        if unnamed := [column + 1 for column in set(table.unnamed()) - ignored if not table.is_blank(column)]:
            dropped.append(f"Left out of {table.path.name} for having no name: column {str(sorted(unnamed))[1:-1]}.")
        with formats.reading(table.path):
            labels = None if label is None else self.classes_of_texts(table.text(label))
            clients = None if client is None else self.values_of_texts(table.filled_text(client), "clients")
            parts = [*self._numbers(table, numeric), *(self._one_hot(table, column) for column in sorted(categories))]
        features = scipy.sparse.hstack([matrix for matrix, _ in parts], "csr") if len(parts) > 1 else parts[0][0]
        return Rows(labels, clients, features, tuple(name for _, names in parts for name in names), tuple(dropped))

    def _role(self, table: Table, setting: str, training: bool) -> int | None:
        """A column that the user has named must be there, unless the name only comes with a saved model."""
        name, usual = getattr(self, setting), getattr(Columns, setting)
        if name == usual or (not training and table.find(name) is None):
            return table.find(usual)
        return table.column(name, f"data.{setting}")

    def _numbers(self, table: Table, columns: list[int]) -> Iterator[tuple[scipy.sparse.csr_array, list[str]]]:
        kinds = table.cells.schema.types
        for column in columns:
            table.find(table.header[column])
        vectors = [column for column in columns if pa.types.is_nested(kinds[column])]
        plain = sorted(set(columns) - set(vectors))
        yield sparse_numbers(table, plain, self.decimal, ADVICE), [table.header[column] for column in plain]
        for column in vectors:
            matrix = _vectors(table, column)
            yield matrix, [f"{table.header[column]}[{place}]" for place in range(matrix.shape[1])]

    def _one_hot(self, table: Table, column: int) -> tuple[scipy.sparse.csr_array, list[str]]:
        coded = self.values_of_texts(table.text(column), f"values of {table.header[column]!r}")
        rows = np.flatnonzero(coded.numbers != UNLABELLED)
        entries = np.ones(len(rows), np.float32), (rows, coded.numbers[rows])
        matrix = scipy.sparse.csr_array(entries, shape=(len(table), len(coded.names)))
        return matrix, [f"{table.header[column]}={name}" for name in coded.names]


def _refuse_totals(table: Table) -> None:
    """A spreadsheet's last row would pass for one more node or sample."""
    if not len(table) or not isinstance(last := table.cells.column(0)[-1].as_py(), str):
        return
    if last.strip(": ").casefold() in TOTALS and pc.index(table.cells.column(0), last).as_py() == len(table) - 1:
        raise table.error(len(table) - 1, 0, f"{last!r} looks like a row of totals. Remove it or, if not, move it up.")


def sparse_numbers(table: Table, columns: list[int], decimal: DecimalMark, advice: str = "") -> scipy.sparse.csr_array:
    blocks = [scipy.sparse.csr_array(block) for block in number_blocks(table, columns, decimal, advice)]
    return scipy.sparse.vstack(blocks, "csr") if len(blocks) > 1 else blocks[0]


def _vectors(table: Table, column: int) -> scipy.sparse.csr_array:
    """A Parquet column that holds a list of numbers in each row, such as an embedding."""
    lists = table.cells.column(column)
    inner = getattr(lists.type, "value_type", pa.null())
    if not (pa.types.is_floating(inner) or pa.types.is_integer(inner)):
        raise InputError(f"the column {table.header[column]!r} holds {lists.type}.{ADVICE}")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if len(uneven := np.flatnonzero(lengths != lengths[:1])):
        raise table.error(uneven[0], column, f"its list has {lengths[uneven[0]]:,} numbers, not {lengths[0]:,}.")
    with np.errstate(over="ignore"):
        values = pc.list_flatten(lists).to_numpy().astype(np.float32).reshape(len(lengths), lengths.max(initial=0))
    if not (finite := np.isfinite(values).all(1)).all():
        raise table.error(finite.argmin(), column, "its list holds a value that is not a finite float32 number.")
    return scipy.sparse.csr_array(values)
