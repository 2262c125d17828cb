"""Node features that lie beside the table of nodes, as `.npy`, `.npz`, `.mtx` or JSON."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.columns import Block
from fedtd_fast.importers.gaps import Gaps
from fedtd_fast.importers.graphs import matrix_market
from fedtd_fast.importers.table_rows import TextRows
from fedtd_fast.importers.tables import Text, listed
from fedtd_fast.ops.features import MAX_WIDTH

# JSON's null is a gap.
NUMBERS = {int, float, bool, type(None)}


@dataclass
class FeatureFile(TextRows, Gaps):
    """A relative `features_file` lies in the dataset's folder."""

    features_file: str | None = None
    """A file of further features, relative to the folder, or `none`. Unset, one with `features` in its name."""
    feature_rows: Literal["table", "id"] | None = None
    """The rows of a matrix follow the `table`, or row i belongs to `id` i. Asked for where the two differ."""
    feature_lists: Literal["values", "columns"] | None = None
    """A JSON list holds `values`, or names the `columns` that hold a 1. Lists of unequal length imply the second."""

    def features_in(self, path: Path, ids: Any) -> Block:
        """A row for each id."""
        with formats.reading(path):
            if (suffix := path.suffix.lower()) == ".json":
                matrix, notes = self._from_json(path, ids)
                return Block(matrix, notes=tuple(notes))
            if suffix == ".mtx":
                matrix = matrix_market.read(path, self.encoding, len(ids))
            else:
                matrix = formats.read_npy(path) if suffix == ".npy" else _matrix_in_npz(path)
            matrix = self.checked(matrix[:, None] if matrix.ndim == 1 else matrix, len(ids))
            return Block(self.in_table_order(matrix, ids))

    def in_table_order(self, matrix: scipy.sparse.csr_array, ids: Any) -> scipy.sparse.csr_array:
        return matrix[self.rows_of_nodes(ids)]

    def rows_of_nodes(self, ids: Any) -> np.ndarray:
        """Each node's row in a matrix, which follows the table or the ids' numbers."""
        if self.feature_rows == "table":
            return np.arange(len(ids))
        counting = pa.array(np.arange(len(ids) + 1)).cast(ids.type)
        numbers = pc.index_in(ids, value_set=counting).fill_null(-1).to_numpy()
        rows = numbers - numbers.min(initial=1)
        are_rows = numbers.min(initial=0) >= 0 and rows.max(initial=0) < len(ids)
        if self.feature_rows == "id" and not are_rows:
            raise InputError("data.feature_rows=id needs ids that count from 0 or 1 without gaps.")
        if not are_rows or (rows == np.arange(len(ids))).all():
            return np.arange(len(ids))
        if self.feature_rows is None:
            raise InputError(
                "the ids are row numbers, but the table lists them out of order, so these rows could follow either. "
                "Set data.feature_rows to table or to id."
            )
        return rows

    def _from_json(self, path: Path, ids: Any) -> tuple[scipy.sparse.csr_array, list[str]]:
        try:
            given = json.loads(Text(path, self.encoding).read(growth=16), object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise InputError(f"it is not valid JSON: {error}.") from error
        if isinstance(given, list):
            matrix, notes = self._from_lists(given, [f"row {row + 1}" for row in range(len(given))])
            return self.in_table_order(self.checked(matrix, len(ids)), ids), notes
        if not isinstance(given, dict):
            raise InputError("it must hold a list of rows, or an object that maps each id to its row.")
        names = ids.to_pylist()
        if lacking := [name for name in names if name not in given]:
            raise InputError(f"it has no features for the node {listed(lacking)}.")
        matrix, notes = self._from_lists([given[name] for name in names], [f"node {name!r}" for name in names])
        if extra := len(given) - len(names):
            notes.append(f"{extra:,} entries of {path.name} belong to no node, and were left out.")
        return self.checked(matrix, len(ids)), notes

    def _from_lists(self, rows: list[Any], places: list[str]) -> tuple[Any, list[str]]:
        """Each list holds a node's values or, as in the MUSAE graphs, the columns in which it has a 1."""
        for row, place in zip(rows, places, strict=True):
            if not isinstance(row, list):
                raise InputError(f"{place} must be a list of numbers, but is {json.dumps(row)[:40]}.")
            if not set(map(type, row)) <= NUMBERS:
                column = next(column for column, value in enumerate(row) if type(value) not in NUMBERS)
                raise InputError(f"{place}, column {column + 1}: {json.dumps(row[column])[:40]} is not a number.")
        lengths = np.array(list(map(len, rows)), np.int64)
        values = np.array(list(itertools.chain.from_iterable(rows)), float)
        uneven = np.flatnonzero(lengths != lengths[:1])
        if self.feature_lists != "columns" and not len(uneven):
            return values.reshape(len(rows), lengths.max(initial=0)), []
        are_columns = len(values) and ((values >= 0) & (values < MAX_WIDTH) & (values == np.floor(values))).all()
        if self.feature_lists == "columns" and not are_columns:
            raise InputError(f"data.feature_lists=columns needs whole numbers from 0 to {MAX_WIDTH - 1:,}.")
        # A row of values that was cut short must not pass for a list of columns.
        if self.feature_lists != "columns" and (
            self.feature_lists or not are_columns or any(len(set(row)) < len(row) for row in rows)
        ):
            raise InputError(
                f"{places[uneven[0]]} has {lengths[uneven[0]]:,} values, but {places[0]} has {lengths[0]:,}. If these "
                "are the numbers of the columns that hold a 1, set data.feature_lists=columns."
            )
        note = "Each list of features was read as the columns that hold a 1 (data.feature_lists)."
        return ones_at(values.astype(np.int32), lengths), [note]


def ones_at(columns: np.ndarray, lengths: np.ndarray) -> scipy.sparse.csr_array:
    """Row i takes the next `lengths[i]` of the checked `columns`. A repeated column counts once."""
    entries = np.ones(len(columns), bool), columns, np.r_[0, lengths.cumsum()]
    matrix = scipy.sparse.csr_array(entries, shape=(len(lengths), int(columns.max(initial=0)) + 1))
    matrix.sum_duplicates()
    return matrix


def _matrix_in_npz(path: Path) -> Any:
    """What `numpy.savez` or `scipy.sparse.save_npz` wrote."""
    with formats.Npz(path) as arrays:
        names = arrays.names()
        if "indptr" in arrays:
            parts, shape = [arrays[name] for name in ("data", "indices", "indptr")], arrays["shape"]
            layout = arrays.texts("format").astype(str).item() if "format" in arrays else "csr"
            if layout in ("csr", "csc"):
                return formats.checked_sparse(layout, parts[0], parts[1], parts[2], shape)
        if {"row", "col", "data", "shape"} <= set(names):
            # Unlike the other layouts, this one checks its own indices.
            entries = arrays["data"].astype(float), (arrays["row"], arrays["col"])
            return scipy.sparse.coo_array(entries, shape=tuple(map(int, arrays["shape"])))
        usual = [name for name in ("features", "node_features", "x") if name in arrays]
        if len(names) != 1 and not usual:
            raise InputError(f"it needs one array, one named features, or a CSR matrix, but holds {listed(names)}.")
        return arrays.value((usual or names)[0])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name.strip() in values:
            raise InputError(f"the node {name[:40]!r} is repeated.")
        values[name.strip()] = value
    return values
