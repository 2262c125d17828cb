"""The text formats of published graphs: LINQS, Geom-GCN and the Open Graph Benchmark."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.columns import sparse_numbers
from fedtd_fast.importers.graphs.feature_file import ones_at
from fedtd_fast.importers.graphs.graph import GraphWithIds, OwnGraph, Parts
from fedtd_fast.importers.own_split import Given
from fedtd_fast.importers.tables import Delimited, Header, Table, Text
from fedtd_fast.importers.tables.numbers import finite_numbers
from fedtd_fast.ops.features import MAX_WIDTH
from fedtd_fast.ops.graphs import MAX_EDGES, MAX_NODES

GEOM_HEADER = Header([["node_id"]], "Geom-GCN's column 'node_id'")


class Linqs(GraphWithIds):
    """A line of `.content` is an id, features and a label. A line of `.cites` is two ids."""

    def read(self, config: Config) -> Graph:
        path = folders.path_of(config.dataset)
        if path.is_dir():
            content, cites = (folders.one_file(folders.graph_folder(path), end) for end in ("*.content", "*.cites"))
        else:
            content, cites = path.with_suffix(".content"), path.with_suffix(".cites")
        with formats.reading(content):
            nodes = Delimited.headless(Text(content, self.encoding))
            if (last := len(nodes.header) - 1) < 1:
                raise InputError("each line needs an id, any features and a label, between tabs.")
            ids = self.distinct_ids(nodes, 0)
            features = sparse_numbers(nodes, list(range(1, last)), None, gaps=self.keeps_gaps)
            labels = self.classes_of_texts(nodes.text(last))
            edges, dropped = self.edges_of(_with_columns(Text(cites, self.encoding), 2), (0, 1), ids, nodes)
            split = self.split_in_folder(content.parent, len(ids), ids) if path.is_dir() else Given()
            unused = folders.unused(content.parent, (content, cites, *split.used)) if path.is_dir() else ()
            dropped += [*nodes.dropped, *unused]
            return self.assemble(Parts(len(ids), edges, features, labels, ids=ids, dropped=tuple(dropped), split=split))


class GeomGcn(GraphWithIds):
    """Under a header, a line is an id, features between commas, and a label. Nodes go in the order of their ids."""

    def read(self, config: Config) -> Graph:
        folder = folders.graph_folder(folders.path_of(config.dataset))
        path = folders.one_file(folder, "out1_node_feature_label.txt")
        with formats.reading(path):
            nodes = Delimited.under_header(Text(path, self.encoding), GEOM_HEADER)
            if len(nodes.header) != 3:
                raise InputError("it needs three columns between tabs: the id, the features and the label.")
            ids, order = self.distinct_ids(nodes, 0), np.argsort(_whole_numbers(nodes, 0, MAX_NODES), kind="stable")
            ids, labels = ids.take(order), self.classes_of_texts(nodes.text(2).take(order))
            features = self.checked(self._features(nodes), len(ids))[order]
            edge_file = folders.one_file(folder, "out1_graph_edges.txt")
            with formats.reading(edge_file):
                links = Delimited.under_header(Text(edge_file, self.encoding), GEOM_HEADER)
                _require_columns(links, 2)
            edges, dropped = self.edges_of(links, (0, 1), ids, nodes)
            split = self.split_in_folder(folder, len(ids), ids)
            dropped += [*nodes.dropped, *folders.unused(folder, (path, edge_file, *split.used))]
            return self.assemble(Parts(len(ids), edges, features, labels, ids=ids, dropped=tuple(dropped), split=split))

    def _features(self, nodes: Table) -> object:
        lists = pc.split_pattern(nodes.filled_text(1), ",")
        lengths = pc.list_value_length(lists).to_numpy()

        def fault(cell: int, problem: str) -> InputError:
            return nodes.error(int(np.searchsorted(lengths.cumsum(), cell, side="right")), 1, problem)

        values = finite_numbers(pc.utf8_trim_whitespace(lists.flatten()), fault, gaps=self.keeps_gaps)
        # Actor's header has this word, and its rows list the columns that hold a 1.
        if "feature_amount" in nodes.header[1]:
            if len(wrong := np.flatnonzero((values < 0) | (values >= MAX_WIDTH) | (values != np.floor(values)))):
                raise fault(wrong[0], f"{values[wrong[0]]:g} is not the number of a column.")
            return ones_at(values.astype(np.int32), lengths)
        if len(uneven := np.flatnonzero(lengths != lengths[:1])):
            raise nodes.error(uneven[0], 1, f"it has {lengths[uneven[0]]:,} features, not {lengths[0]:,}.")
        return values.reshape(len(lengths), lengths.max(initial=1))


class Ogb(OwnGraph):
    """One graph with one label per node. Its files have no header, and nodes are numbered from 0."""

    def read(self, config: Config) -> Graph:
        folder = folders.graph_folder(folders.path_of(config.dataset))
        stems = ("edge", "node-feat", "node-label", "num-node-list", "num-edge-list")
        files = {stem: folders.optional_file(folder, f"{stem}.csv.gz", f"{stem}.csv") for stem in stems}
        with formats.reading(folder):
            declared = {stem: _count(path) for stem in stems[3:] if (path := files[stem])}
            labels = features = None
            if path := files["node-label"]:
                labels = self.classes_of_texts(_with_columns(path, 1, keep_empty=True).text(0))
            if path := files["node-feat"]:
                table = Delimited.headless(path, keep_empty=True)
                features = sparse_numbers(table, list(range(len(table.header))), ".", gaps=self.keeps_gaps)
            if features is None and labels is None:
                raise InputError("it has neither node-feat.csv.gz nor node-label.csv.gz.")
            nodes = len(labels.numbers) if labels else len(table)
            links = _with_columns(folders.one_file(folder, "edge.csv.gz", "edge.csv"), 2)
            for stem, found in zip(stems[3:], (nodes, len(links)), strict=True):
                if declared.get(stem, found) != found:
                    raise InputError(f"{stem} says {declared[stem]:,}, but the other files hold {found:,}.")
            edges = np.stack([_whole_numbers(links, column, nodes) for column in (0, 1)])
            dropped = folders.unused(folder, files.values())
            return self.assemble(
                Parts(
                    nodes,
                    edges,
                    features,
                    labels,
                    dropped=dropped,
                    split=self.split_in_folder(folder.parent if folder.name == "raw" else folder, nodes),
                )
            )


def _with_columns(path: Path | Text, count: int, *, keep_empty: bool = False) -> Table:
    table = Delimited.headless(path, width=count, keep_empty=keep_empty)
    _require_columns(table, count)
    return table


def _require_columns(table: Table, count: int) -> None:
    if len(table.header) != count:
        raise formats.unreadable(table.path, f"its rows have {len(table.header):,} cells, but need {count}.")


def _count(path: Path) -> int:
    if len(table := _with_columns(path, 1)) != 1:
        raise formats.unreadable(path, f"it lists {len(table):,} graphs, but nodes are classified in one.")
    return int(_whole_numbers(table, 0, max(MAX_NODES, MAX_EDGES))[0])


def _whole_numbers(table: Table, column: int, limit: int) -> np.ndarray:
    texts = table.text(column)
    fitting = pc.and_(pc.ascii_is_decimal(texts), pc.less(pc.binary_length(texts), 19))
    numbers = pc.if_else(fitting, texts, str(limit)).cast("int64").to_numpy()
    if len(wrong := np.flatnonzero(numbers >= limit)):
        raise table.error(
            wrong[0], column, f"{texts[wrong[0]].as_py()[:40]!r} is not a number from 0 to {limit - 1:,}."
        )
    return numbers
