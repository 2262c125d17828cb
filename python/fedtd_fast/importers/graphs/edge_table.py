"""A table of edges, with a header or without."""

import csv
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats, tables
from fedtd_fast.importers.columns import sparse_numbers
from fedtd_fast.importers.graphs import matrix_market
from fedtd_fast.importers.graphs.feature_file import FeatureFile
from fedtd_fast.importers.graphs.graph import GraphWithIds, edges_of_matrix
from fedtd_fast.importers.labels import places_of
from fedtd_fast.importers.tables import Delimited, Header, NoHeader, Spreadsheet, Text, listed
from fedtd_fast.importers.tables.delimited import separators_of
from fedtd_fast.importers.tables.numbers import NUMBER
from fedtd_fast.importers.tables.table import filled

USUAL = ("source", "target")
OTHER_NAMES = (
    *(("src", "dst"), ("from", "to"), ("source_id", "target_id"), ("source", "destination"), ("from_id", "to_id")),
    *(("id_1", "id_2"), ("id1", "id2"), ("node_1", "node_2"), ("node1", "node2"), ("fromnodeid", "tonodeid")),
)
# A list of edges may well have this many columns: its two ends, and a weight.
NARROW = 3
SETTINGS = "data.source_column and data.target_column"


@dataclass
class EdgeTable(FeatureFile, GraphWithIds):
    """Edges have no direction, so it does not matter which end is the source."""

    source_column: str = "source"
    """In `edges`. Names such as `from`, or the only two columns, are found too."""
    target_column: str = "target"
    """Likewise."""

    def edges_in(
        self, path: Path, ids: Any, nodes: Spreadsheet, *, numbered: bool
    ) -> tuple[np.ndarray, list[str], list[str]]:
        """The edges by node number, what was dropped, and notes. `numbered` lets the settings be columns' numbers."""
        named, notes = (self.source_column, self.target_column), []
        with formats.reading(path):
            if matrix_market.is_matrix(path, self.encoding):
                return self._edges_of_matrix(matrix_market.read(path, self.encoding, len(ids)), ids, path)
            if numbered and all(map(str.isdecimal, named)):
                table = self._headless(path, ids)
            else:
                choices = [USUAL, *OTHER_NAMES] if named == USUAL else [named]
                header = Header(choices, f"the columns {named[0]!r} and {named[1]!r} ({SETTINGS})")
                try:
                    table = tables.open_table(path, header, self.encoding)
                    named = next((pair for pair in choices if None not in map(table.find, pair)), named)
                except NoHeader as error:
                    if named != USUAL:
                        raise
                    table = self._headless(path, ids)
                    if len(table) == len(table.header) == len(ids) > NARROW:
                        return self._edges_of_matrix(sparse_numbers(table, list(range(len(ids))), None), ids, path)
                    table = _as_edge_list(table, ids)
                    notes = _settle_first_row(table, ids, error)
                    named = ("1", "2") if notes else named
            ends = self._ends(table, named)
            edges, dropped = self.edges_of(table, ends, ids, nodes)
        if others := [name for column, name in enumerate(table.header) if name and column not in ends]:
            dropped.append(f"Edges carry no values, so these columns of {path.name} are unused: {listed(others)}.")
        return edges, dropped, notes

    def _edges_of_matrix(self, matrix: Any, ids: Any, path: Path) -> tuple[np.ndarray, list[str], list[str]]:
        edges, dropped = edges_of_matrix(matrix, len(ids), path.name)
        node_of_row = self.rows_of_nodes(ids).argsort()
        return node_of_row[edges], dropped, [f"{path.name} was read as an adjacency matrix."]

    def _ends(self, table: Spreadsheet, named: tuple[str, str]) -> tuple[int, int]:
        columns = [column for column in range(len(table.header)) if column not in table.unnamed()]
        if named == USUAL and len(columns) == 2:
            return columns[0], columns[1]
        source, target = table.column(named[0], "data.source_column"), table.column(named[1], "data.target_column")
        if source == target:
            raise InputError(f"{SETTINGS} name the same column.")
        return source, target

    def _headless(self, path: Path, ids: Any) -> Spreadsheet:
        if not tables.is_text(path):
            return tables.open_table(path, None)
        # Where ids start with a comment's mark, as hashtags do, a comment has a space after it.
        comments = [(mark, rf"^[ \t]*{mark}{' ' * _any_starts(ids, mark)}.*", "") for mark in "#%"]
        text = Text(path, self.encoding).rewritten(
            *comments,
            ("# ", r"[ \t]# .*", ""),
            # NetworkX ends each line with the edge's attributes.
            ("{", r"[ \t,;]\{['}].*", ""),
            ("\t\n", r"(?<!\t)\t+$", ""),
        )
        return Delimited.headless(_without_titles(text), width=2).numbered()


def _any_starts(ids: Any, mark: str) -> bool:
    return bool(pc.any(pc.starts_with(ids, mark)).as_py())


def _without_titles(text: Text) -> Text:
    """First lines that hold words, and not the separator of the lines after them."""
    top = list(itertools.islice(text.lines(), 100))
    mark = separators_of(text)[0].strip(" ")

    def is_title(line: str) -> bool:
        cells = next(csv.reader([line], delimiter=mark), []) if mark else line.split()
        return filled(cells) < 2 and not re.match(r'\s*"?\d', line) if mark else not cells

    count = len(list(itertools.takewhile(is_title, top)))
    if not "".join(top[:count]).strip():
        return text
    return text.rewritten(("", rf"\A(.*\n){{{count}}}", "\n" * count))


def _as_edge_list(table: Spreadsheet, ids: Any) -> Spreadsheet:
    """Turns two rows of ends into two columns, and refuses other layouts, whose first two columns are no edges."""
    rows, width = len(table), len(table.header)
    if width < NARROW or not rows:
        return table
    first = [places_of(table.text(column), ids) for column in range(NARROW)]
    if rows == 2 and (width > NARROW or np.min(first) >= 0):
        columns = table.cells.columns
        ends = pa.concat_arrays([chunk for column in columns for chunk in column.chunks])
        turned = Spreadsheet(table.path, ["1", "2"], pa.table({"1": ends[::2], "2": ends[1::2]}))
        turned.dropped.append(f"{table.path.name} has two rows, so each of its columns was read as an edge.")
        return turned
    layout = None
    variety = [len(np.unique(places[1:])) for places in first]
    if width > NARROW and (abs(width - len(ids)) <= 1 or variety[1] <= 2 < len(ids) <= rows):
        layout = "is a matrix"
    elif width > max(rows, NARROW):
        layout = "has an edge in each column"
    elif np.min(first) >= 0 and variety[0] == rows - 1 > NARROW and 2 * variety[2] > variety[1]:
        layout = "has a row for each node, with its neighbours, or its first column could number the rows"
    # A header that names other columns has a message of its own.
    is_named = sum(not re.match(NUMBER, cell.strip()) for cell in table.row(0)) > 1 and max(at[0] for at in first) < 0
    if layout and not is_named:
        raise InputError(
            f"with {rows:,} rows of {width:,} cells, it seems that it {layout}. Save a list with an edge in each row, "
            f"under a header that names {listed(USUAL)}, or a square adjacency matrix with no names."
        )
    return table


def _settle_first_row(table: Spreadsheet, ids: Any, no_header: NoHeader) -> list[str]:
    """Takes it for a header if it holds no id. Otherwise returns a note that it is an edge."""
    if len(table.header) < 2:
        raise no_header
    if not len(table):
        return [f"{table.path.name} lists no edges."]
    known = [places_of(table.text(column), ids) >= 0 for column in (0, 1)]
    first = [cell.strip() for cell in table.row(0)[:2]]
    if not first[0] or not (known[0][0] or known[1][0] or all(re.match(NUMBER, cell) for cell in first)):
        table.use_first_row_as_header()
        table.follow_header([]).dropped.append(
            f"The first row of {table.path.name} is its header: {listed(table.header)}."
        )
        return []
    return [f"{table.path.name} has no header, so its first row, {listed(first)}, is an edge."]
