"""Node features in a table of their own: a row for each node, or a row for each node, column and value."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from fedtd_fast.data.sources import GAP_ADVICE
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats, tables
from fedtd_fast.importers.columns import Block, Columns, sparse_numbers
from fedtd_fast.importers.graphs.feature_file import FeatureFile
from fedtd_fast.importers.labels import places_of
from fedtd_fast.importers.table_names import ID_NAMES
from fedtd_fast.importers.table_rows import TextRows, leave_out_summaries
from fedtd_fast.importers.tables import Header, NoHeader, Spreadsheet, listed
from fedtd_fast.importers.tables.numbers import GAP, NUMBER, number_blocks
from fedtd_fast.ops.features import MAX_WIDTH

COLUMN_NAMES = ("column", "col", "feature", "feature_id", "feature_index", "feature_name", "attribute", "variable")
VALUE_NAMES = ("value", "val", "weight", "count", "data")


@dataclass
class FeatureTable(FeatureFile, Columns, TextRows):
    id_column: str = "id"
    """The column of ids. `node_id` and the like are found too. Ids are text, so `007` is not `7`, but an edge's
    `7.0` finds `7`."""

    def open_features(self, path: Path, ids: Any) -> tuple[Spreadsheet, int | None]:
        """The table, and its column of ids if it has one."""
        names = (self.id_column, *ID_NAMES)
        with formats.reading(path):
            try:
                table = tables.open_table(path, Header([[name] for name in names], ""), self.encoding)
            except NoHeader:
                table = tables.open_table(path, None, self.encoding)
                if _starts_with_header(table, len(ids)):
                    table.use_first_row_as_header()
                    table.follow_header([])
            column = table.first_of(names)
            leave_out_summaries(table, column, None)
            return table, _first_if_ids(table, ids) if column is None else column

    def features_in_table(self, table: Spreadsheet, column: int | None, ids: Any) -> Block:
        with formats.reading(table.path):
            if column is not None and (long := _long_columns(table, column)):
                return self._from_long(table, column, *long, ids)
            if column is not None:
                self.leave_out_repeats(table, column)
            roles = [table.find(self.label_column), table.find(self.client_column)]
            block = self.features_of(table, (column, *roles))
            if column is None:
                matrix = self.in_table_order(self.checked(block.matrix, len(ids)), ids)
                return replace(block, matrix=matrix, notes=(f"{table.path.name} has no ids, so its rows go by order.",))
            rows, matrix = places_of(ids, table.text(column)), block.matrix
            if (lacking := rows < 0).any():
                if not self.keeps_gaps or lacking.all():
                    raise InputError(
                        f"it has no features for the node {listed(ids.filter(pa.array(lacking)))}.{GAP_ADVICE}"
                    )
                matrix = scipy.sparse.vstack(
                    [matrix, scipy.sparse.csr_array(np.full((1, matrix.shape[1]), np.nan))], "csr"
                )
            dropped = _strays(table, len(table) - int((~lacking).sum()))
            note = f"Each row of {table.path.name} was read as a node's id, in column {column + 1}, and its features."
            return Block(matrix[rows], block.names, (*block.dropped, *dropped), (note,))

    def _from_long(self, table: Spreadsheet, node: int, column: int, value: int | None, ids: Any) -> Block:
        """What is not listed is 0, and without a column of values what is listed is 1."""
        rows, texts = places_of(table.filled_text(node), ids), table.filled_text(column)
        if not (known := rows >= 0).any():
            raise InputError("none of its rows belongs to a node.")
        names: tuple[str, ...] = ()
        if pc.all(pc.match_substring_regex(texts, r"^\d{1,7}(\.0+)?$")).as_py():
            places = sparse_numbers(table, [column], ".").toarray().ravel().astype(np.int64)
        else:
            coded = self.values_of_texts(texts, "features")
            places, names = coded.numbers.astype(np.int64), coded.names
        values = np.ones(len(table), np.float32)
        if value is not None:
            values = np.concatenate(list(number_blocks(table, [value], self.decimal, gaps=self.keeps_gaps))).ravel()
        listed_rows = np.flatnonzero(known)
        _, first, same = np.unique((rows * MAX_WIDTH + places)[known], return_index=True, return_inverse=True)
        earlier = listed_rows[first][same]
        if not (alike := np.isclose(values[known], values[earlier], 0, 0, equal_nan=True)).all():
            problem = f"row {table.row_in_file(earlier[alike.argmin()])} gives this node and column another value."
            raise table.error(listed_rows[alike.argmin()], column, problem)
        kept = listed_rows[first]
        matrix = scipy.sparse.csr_array((values[kept], (rows[kept], places[kept])), shape=(len(ids), places.max() + 1))
        matrix.eliminate_zeros()
        note = f"Each row of {table.path.name} was read as a node, a column and a value. What it does not list is 0."
        dropped = [*table.dropped, *_strays(table, int((~known).sum()))]
        if others := [name for at, name in enumerate(table.header) if name and at not in (node, column, value)]:
            dropped.append(f"These columns of {table.path.name} are unused: {listed(others)}.")
        return Block(matrix, names, tuple(dropped), (note,))


def _starts_with_header(table: Spreadsheet, nodes: int) -> bool:
    """Words make a header. So do pandas's numbers 0, 1, 2 where they are one row too many."""
    if not len(table):
        return False
    first = [cell.strip() for cell in table.row(0)]
    if any(not re.match(f"{GAP}|{NUMBER}|^(true|false)$", cell.replace(",", ".")) for cell in first[1:] or first):
        return True
    numbers = first[not first[0] :]
    return numbers == list(map(str, range(len(numbers)))) and (len(table) == nodes + 1 or not first[0])


def _first_if_ids(table: Spreadsheet, ids: Any) -> int | None:
    """A first column holds ids if it names only nodes, and either each at most once or in more or fewer rows."""
    if len(table.header) < 2 or not len(table) or table.is_nested(0):
        return None
    places = places_of(table.text(0), ids)
    if len(table) != len(ids):
        return 0 if (places >= 0).mean() > 0.5 else None
    return 0 if places.min() >= 0 and len(np.unique(places)) == len(ids) else None


def _long_columns(table: Spreadsheet, node: int) -> tuple[int, int | None] | None:
    """The columns that hold a feature's name and its value, if the table has that form."""
    others = [column for column in range(len(table.header)) if column != node and column not in table.unnamed()]
    column, value = table.first_of(COLUMN_NAMES), table.first_of(VALUE_NAMES)
    repeated = 0 < len(pc.unique(table.text(node))) < 0.9 * len(table)
    if (len(others) == 2 or repeated) and column is not None and value is not None:
        return column, value
    if len(others) == 1 and repeated and not _all_repeat(table, node, others[0]):
        has_fractions = pc.any(pc.match_substring_regex(table.text(others[0]), r"^-?\d*[.,]\d*[1-9]")).as_py()
        return None if has_fractions else (others[0], None)
    return (others[0], others[1]) if len(others) == 2 and repeated and not _all_repeat(table, node, others[0]) else None


def _all_repeat(table: Spreadsheet, node: int, column: int) -> bool:
    """Whether a node's rows all have one value in the column, as where rows were copied."""
    pairs = (
        pa.table({"node": table.text(node), "column": table.text(column)}).group_by(["node", "column"]).aggregate([])
    )
    return len(pairs) == len(pc.unique(table.text(node)))


def _strays(table: Spreadsheet, count: int) -> tuple[str, ...]:
    return (f"{count:,} rows of {table.path.name} belong to no node, and were left out.",) if count else ()
