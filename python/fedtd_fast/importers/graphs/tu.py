"""The text format of the TUDataset collection (Morris et al., 2020). Nodes and graphs are numbered from 1."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.data.graph_sets import GraphSet
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.graphs.graph_set import Members, OwnGraphSet
from fedtd_fast.importers.tables import Delimited, Spreadsheet, as_text
from fedtd_fast.importers.tables.numbers import integers, number_blocks

PARTS = (
    *("A", "graph_indicator", "graph_labels", "graph_attributes"),
    *("node_labels", "node_attributes", "edge_labels", "edge_attributes"),
)
# As in PyG, every number from the least node label to the greatest gets a column, unless there are more than this.
MAX_LABEL_RANGE = 4096

Block = tuple[scipy.sparse.csr_array, list[str]]


@dataclass
class TuFolder(OwnGraphSet):
    """Without `node_attributes`, they are used only where nodes have no labels."""

    node_attributes: bool | None = None
    """Use the nodes' attributes. Unset, only where they have no labels."""

    def read(self, config: Config) -> GraphSet:
        return self.read_folder(folders.graph_folder(folders.path_of(config.dataset)))

    def read_folder(self, folder: Path) -> GraphSet:
        files = _Files(folder)
        with formats.reading(folder):
            member = _members(files.table("graph_indicator", columns=1))
            edges = _edges(files.table("A", columns=2), member)
            blocks = self._features(files, len(member))
            labels = self._labels(files, int(member[-1]) + 1)
            formats.require_memory(64 * int(member[-1]))
            sizes = np.bincount(member)
            features = scipy.sparse.hstack([block for block, _ in blocks], "csr") if blocks else None
            names = tuple(name for _, names in blocks for name in names)
            split = self.split_in_folder(folder, len(sizes), as_text(pa.array(np.arange(len(sizes)) + 1)))
            dropped = tuple(files.unused())
            return self.assemble(Members(sizes, edges, features, labels, split, None, names, dropped, first_id=1))

    def _features(self, files: "_Files", nodes: int) -> list[Block]:
        blocks: list[Block] = []
        if self.node_attributes is None:
            self.node_attributes = "node_attributes" in files and "node_labels" not in files
        if self.node_attributes:
            table = files.table("node_attributes", rows=(nodes, "nodes"))
            columns = list(range(len(table.header)))
            matrix = scipy.sparse.vstack([*map(scipy.sparse.csr_array, number_blocks(table, columns, "."))], "csr")
            blocks.append((matrix, [f"attribute {column + 1}" for column in columns]))
        if "node_labels" in files:
            table = files.table("node_labels", rows=(nodes, "nodes"))
            names = ["label", *(f"label {column + 1}" for column in range(1, len(table.header)))]
            blocks += [_one_hot(integers(table, column), name) for column, name in enumerate(names)]
        return blocks

    def _labels(self, files: "_Files", graphs: int) -> np.ndarray | None:
        """COLORS-3 and TRIANGLES keep their classes among the attributes."""
        part = "graph_attributes" if "graph_attributes" in files and "graph_labels" not in files else "graph_labels"
        if part not in files and not self.needs_labels:
            return None
        return integers(files.table(part, columns=1, rows=(graphs, "graphs")), 0)


class _Files:
    def __init__(self, folder: Path) -> None:
        self._read: set[str] = set()
        found = {part: folders.optional_file(folder, f"*_{part.lower()}.txt") for part in PARTS}
        self._paths = {part: path for part, path in found.items() if path}
        sets = {path.name[: -len(f"_{part}.txt")].casefold(): path.name for part, path in self._paths.items()}
        if len(sets) > 1:
            raise formats.unreadable(folder, "it has files of two sets, {} and {}.".format(*sets.values()))

    def __contains__(self, part: str) -> bool:
        return part in self._paths

    def table(self, part: str, *, columns: int | None = None, rows: tuple[int, str] | None = None) -> Spreadsheet:
        """`rows` is how many lines it must have, and of what."""
        if part not in self:
            raise InputError(f"it has no file NAME_{part}.txt.")
        self._read.add(part)
        table = Delimited.headless(self._paths[part], width=columns or 1)
        table = table.with_width(columns) if columns else table
        if rows and len(table) != rows[0]:
            known = f"{self._paths['graph_indicator'].name} has {rows[0]:,} {rows[1]}"
            if len(table) > rows[0]:
                raise table.error(rows[0], 0, f"this line is one too many, since {known}.")
            raise formats.unreadable(table.path, f"it ends after {len(table):,} lines, but {known}.")
        return table

    def unused(self) -> list[str]:
        return [
            f"{path.name} is unused" + (" (data.node_attributes)." if part == "node_attributes" else ".")
            for part, path in self._paths.items()
            if part not in self._read
        ]


def _members(table: Spreadsheet) -> np.ndarray:
    """Each node's graph, from 0."""
    if not len(numbers := integers(table, 0)):
        raise formats.unreadable(table.path, "it has no nodes.")
    steps = np.diff(numbers, prepend=0)
    if len(wrong := np.flatnonzero((steps < 0) | (numbers < 1))):
        raise table.error(wrong[0], 0, f"graph {numbers[wrong[0]]} is out of order. Graphs count up from 1.")
    return numbers - 1


def _edges(table: Spreadsheet, member: np.ndarray) -> np.ndarray:
    edges = np.stack([integers(table, 0), integers(table, 1)]) - 1
    if len(outside := np.argwhere((edges.T < 0) | (len(member) <= edges.T))):
        row, column = outside[0].tolist()
        raise table.error(row, column, f"there is no node {edges[column, row] + 1}, only 1 to {len(member):,}.")
    if len(crossing := np.flatnonzero(member[edges[0]] != member[edges[1]])):
        near, far = member[edges[:, crossing[0]]] + 1
        raise table.error(crossing[0], 1, f"the edge joins graph {near} to graph {far}.")
    return edges


def _one_hot(values: np.ndarray, name: str) -> Block:
    known = np.arange(values.min(), values.max() + 1) if np.ptp(values) < MAX_LABEL_RANGE else np.unique(values)
    entries = np.ones(len(values), np.float32), np.searchsorted(known, values), np.arange(len(values) + 1)
    return scipy.sparse.csr_array(entries, (len(values), len(known))), [f"{name}={value}" for value in known.tolist()]
