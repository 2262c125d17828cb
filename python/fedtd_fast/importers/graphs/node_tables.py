"""A folder or a workbook with a table of nodes and a table of edges."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import scipy.sparse
from pydantic import Field

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats, table_names, tables
from fedtd_fast.importers.bookkeeping import words
from fedtd_fast.importers.columns import Block
from fedtd_fast.importers.graphs.edge_table import EdgeTable
from fedtd_fast.importers.graphs.feature_table import FeatureTable
from fedtd_fast.importers.graphs.graph import Parts
from fedtd_fast.importers.table_names import ID_NAMES
from fedtd_fast.importers.table_rows import NO_HEADER, leave_out_summaries
from fedtd_fast.importers.tables import Header, Spreadsheet


@dataclass
class NodeTables(FeatureTable, EdgeTable):
    """A relative file lies in the dataset's folder. In a workbook, it is the name of a sheet."""

    nodes_file: str | None = None
    """The table of nodes. By default, the file or sheet named like `nodes`, `target` or `labels`."""
    edges_file: str | None = None
    """The table of edges. By default, the one named like `edges` or `links`."""
    header: bool = True
    """Whether the nodes' table has a header. If not, its columns are named 1, 2 and so on, and the first is the id."""
    first_node: Annotated[int, Field(ge=0, le=1)] | None = None
    """For nodes without ids: their rows are numbered from this, 0 or 1."""

    def read(self, config: Config) -> Graph:
        place = folders.graph_folder(folders.path_of(config.dataset))
        if not (self.nodes_file or self.edges_file):
            folders.refuse_unless_tables(place)
        files = table_names.chosen(place, folders.entries(place), self.nodes_file, self.edges_file, self.features_file)
        node_file, edge_file, feature_file = (file and folders.path_of(file) for file in files)
        assert node_file and edge_file
        with formats.reading(node_file):
            nodes, id_column = self._open_nodes(node_file)
            leave_out_summaries(nodes, id_column, nodes.find(self.label_column))
            ids = self.distinct_ids(nodes, id_column)
            in_table = feature_file and feature_file.suffix.lower() not in table_names.ARRAY_ENDINGS
            beside = self.open_features(feature_file, ids) if feature_file and in_table else None
            self.check_named([nodes, beside[0]] if beside else [nodes])
            rows = self.rows_of(nodes, id_column)
        edges, dropped, notes = self.edges_in(edge_file, ids, nodes, numbered=not self.header)

        features = rows.features
        split = self.split_in_folder(place, len(ids), ids) if rows.split.roles is None else rows.split
        if feature_file:
            more = self.features_in_table(*beside, ids) if beside else self.features_in(feature_file, ids)
            features = _joined(features, more, feature_file.stem)
        parts = Parts(
            len(ids),
            edges,
            features.matrix,
            rows.labels,
            rows.clients,
            ids,
            features.names,
            (*features.dropped, *dropped, *folders.unused(place, (*files, *split.used))),
            (*notes, *features.notes),
            split,
        )
        with formats.reading(node_file):
            return self.assemble(parts)

    def _open_nodes(self, path: Path) -> tuple[Spreadsheet, int]:
        """The table and its column of ids. Without an `id`, that is one of a like name, or pandas's index."""
        usual = self.id_column == NodeTables.id_column or not self.for_training
        names = tuple(dict.fromkeys((self.id_column, *(ID_NAMES if usual else ()))))
        choices = [[self.id_column, self.label_column], [self.label_column], *([name] for name in names)]
        wanted = f"the column {self.id_column!r} (data.id_column) or {self.label_column!r} (data.label_column)"
        table = tables.open_table(path, Header(choices, wanted, NO_HEADER) if self.header else None, self.encoding)
        if self.first_node is not None:
            leave_out_summaries(table, None, table.find(self.label_column))
            return table, _with_ids(table, np.arange(len(table)) + self.first_node)
        if not self.header and self.id_column == NodeTables.id_column and table.find("1") is not None:
            table.rename(["id", "label"] if len(table.header) == 2 and self.label_column == "label" else table.header)
            return table, 0
        if (column := table.find(self.id_column)) is not None or not usual:
            return table, table.column(self.id_column, "data.id_column") if column is None else column
        if table.index is not None and not table.unnamed():
            _with_ids(table, table.index)
        column = table.first_of(ID_NAMES[:-1])
        if column is None:
            # An index is the ids only if no other column could be. A name may be just a title.
            index = [column for column in table.unnamed() if not table.is_blank(column)]
            rivals = [name for name in table.header if words(name).endswith(("_id", "_key"))]
            column = table.first_of(ID_NAMES[-1:]) if not index else None if rivals else index[0]
        if column is None:
            raise InputError(
                f"it has no column {self.id_column!r}, only {tables.listed(table.header)}. If edges name nodes by "
                "their rows, set data.first_node=0, or 1 to count from 1. Otherwise name the ids in data.id_column."
            )
        shown = repr(table.header[column]) if column not in table.unnamed() else "the column without a name"
        table.dropped.append(
            f"{path.name} has no column 'id', so {shown} gave the ids, and no feature (data.id_column)."
        )
        return table, column


def _with_ids(table: Spreadsheet, ids: np.ndarray) -> int:
    """Adds them as a last column, without a name."""
    table.cells = table.cells.append_column("", [pa.array(ids)])
    table.rename([*table.header, ""])
    return len(table.header) - 1


def _joined(first: Block, second: Block, stem: str) -> Block:
    dropped, notes = (*first.dropped, *second.dropped), (*first.notes, *second.notes)
    if not first.names:
        return Block(second.matrix, second.names, dropped, notes)
    names = second.names or tuple(f"{stem}[{column}]" for column in range(second.matrix.shape[1]))
    if set(map(tables.folded, names)) & set(map(tables.folded, first.names)):
        names = tuple(f"{stem}[{name}]" for name in names)
    return Block(scipy.sparse.hstack([first.matrix, second.matrix], "csr"), (*first.names, *names), dropped, notes)
