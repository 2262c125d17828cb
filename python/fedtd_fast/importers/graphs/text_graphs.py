"""The text formats of published graphs: LINQS and Geom-GCN."""

import numpy as np
import pyarrow.compute as pc

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.columns import sparse_numbers
from fedtd_fast.importers.graphs.feature_file import ones_at
from fedtd_fast.importers.graphs.graph import GraphWithIds, Parts
from fedtd_fast.importers.own_split import Given
from fedtd_fast.importers.tables import Delimited, Header, Spreadsheet, Text
from fedtd_fast.importers.tables.numbers import finite_numbers, integers
from fedtd_fast.ops.features import MAX_WIDTH
from fedtd_fast.ops.graphs import MAX_NODES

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
            edges, dropped = self.edges_of(
                Delimited.headless(Text(cites, self.encoding), width=2).with_width(2), (0, 1), ids, nodes
            )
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
            ids, order = self.distinct_ids(nodes, 0), np.argsort(integers(nodes, 0, MAX_NODES), kind="stable")
            ids, labels = ids.take(order), self.classes_of_texts(nodes.text(2).take(order))
            features = self.checked(self._features(nodes), len(ids))[order]
            edge_file = folders.one_file(folder, "out1_graph_edges.txt")
            with formats.reading(edge_file):
                links = Delimited.under_header(Text(edge_file, self.encoding), GEOM_HEADER).with_width(2)
            edges, dropped = self.edges_of(links, (0, 1), ids, nodes)
            split = self.split_in_folder(folder, len(ids), ids)
            dropped += [*nodes.dropped, *folders.unused(folder, (path, edge_file, *split.used))]
            return self.assemble(Parts(len(ids), edges, features, labels, ids=ids, dropped=tuple(dropped), split=split))

    def _features(self, nodes: Spreadsheet) -> object:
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
