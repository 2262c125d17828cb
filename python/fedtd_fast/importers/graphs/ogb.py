"""The layout of the Open Graph Benchmark (Hu et al., 2020). Its files have no header, and nodes are numbered from 0."""

from pathlib import Path
from typing import Any

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.data.graph_sets import GraphSet
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.columns import sparse_numbers
from fedtd_fast.importers.graphs.graph import OwnGraph, Parts
from fedtd_fast.importers.graphs.graph_set import Members, OwnGraphSet
from fedtd_fast.importers.tables import Delimited, Spreadsheet
from fedtd_fast.importers.tables.numbers import integers
from fedtd_fast.ops.graphs import MAX_EDGES, MAX_NODES


class Ogb(OwnGraph):
    """One graph with one label per node."""

    def read(self, config: Config) -> Graph:
        return self.read_folder(folders.path_of(config.dataset))

    def read_folder(self, folder: Path) -> Graph:
        files = _Files(folder)
        with formats.reading(files.raw):
            if len(counts := files.counts("node")) > 1:
                raise InputError(f"it lists {len(counts):,} graphs, but has no graph-label.csv.gz.")
            table, values = files.node_tables(counts, {"node-label": 1, "node-feat": None})
            features = _features(values, self.keeps_gaps)
            labels = None if table is None else self.classes_of_texts(table.text(0))
            if features is None and labels is None:
                raise InputError("it has neither node-feat.csv.gz nor node-label.csv.gz.")
            nodes = len(labels.numbers) if labels else features.shape[0]
            _check_total("node", counts, nodes)
            edges = files.edges(np.array([nodes]))
            split = self.split_in_folder(files.top, nodes)
            return self.assemble(Parts(nodes, edges, features, labels, dropped=files.unused(), split=split))


class OgbGraphs(OwnGraphSet):
    """Each graph numbers its own nodes."""

    def read(self, config: Config) -> GraphSet:
        files = _Files(folders.path_of(config.dataset))
        with formats.reading(files.raw):
            sizes, table = files.counts("node"), files.table("graph-label", 1)
            features = _features(files.node_tables(sizes, {"node-feat": None})[0], None)
            assert table is not None
            if len(table) != len(sizes):
                raise InputError(f"it has {len(table):,} labels, but num-node-list gives {len(sizes):,} graphs.")
            if features is not None:
                _check_total("node", sizes, features.shape[0])
            formats.require_memory(64 * int(sizes.sum()))
            edges, split = files.edges(sizes), self.split_in_folder(files.top, len(sizes))
            return self.assemble(Members(sizes, edges, features, integers(table, 0), split, dropped=files.unused()))


class _Files:
    def __init__(self, folder: Path) -> None:
        self.raw, self._read, self._dropped = folders.graph_folder(folder), list[Path](), list[str]()
        self.top = self.raw.resolve().parent if self.raw.resolve().name == "raw" else self.raw

    def table(self, stem: str, width: int | None) -> Delimited | None:
        if not (path := folders.optional_file(self.raw, f"{stem}.csv.gz", f"{stem}.csv")):
            return None
        self._read.append(path)
        # A row of empty cells is a node whose values are missing.
        table = Delimited.of_numbers(path, width=width or 1, keep_empty=stem.startswith("node"))
        self._dropped += table.dropped
        return table.with_width(width) if width else table

    def counts(self, item: str) -> np.ndarray:
        """Of each graph's nodes or edges. Empty without that file."""
        table = self.table(f"num-{item}-list", 1)
        return np.zeros(0, int) if table is None else integers(table, 0, max(MAX_NODES, MAX_EDGES))

    def node_tables(self, counts: np.ndarray, widths: dict[str, int | None]) -> list[Delimited | None]:
        """Empty rows after the last node are left out. Without `counts`, the shortest table says where that is."""
        tables = [self.table(stem, width) for stem, width in widths.items()]
        found = [table for table in tables if table is not None]
        for table in found:
            table.end_after(int(counts.sum()) if len(counts) else min(map(len, found)))
        return tables

    def edges(self, sizes: np.ndarray) -> np.ndarray:
        """Between the nodes of all graphs together."""
        if (table := self.table("edge", 2)) is None:
            raise InputError("it has no file edge.csv.gz or edge.csv.")
        _check_total("edge", counts := self.counts("edge"), len(table))
        if len(counts := counts if len(counts) else np.array([len(table)])) != len(sizes):
            raise InputError(f"num-edge-list must count the edges of each of its {len(sizes):,} graphs.")
        limits = np.repeat(sizes, counts)
        return np.stack([integers(table, end, limits) for end in (0, 1)]) + np.repeat(sizes.cumsum() - sizes, counts)

    def unused(self) -> tuple[str, ...]:
        return (*self._dropped, *folders.unused(self.raw, self._read))


def _features(table: Spreadsheet | None, gaps: bool | None) -> Any:
    return None if table is None else sparse_numbers(table, list(range(len(table.header))), None, gaps=gaps)


def _check_total(item: str, counts: np.ndarray, found: int) -> None:
    if len(counts) and counts.sum() != found:
        raise InputError(f"num-{item}-list says {counts.sum():,}, but the other files hold {found:,}.")
