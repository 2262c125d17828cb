"""A folder with a table of nodes and a table of edges."""

from dataclasses import dataclass

import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.data import formats
from fedtd_fast.data.own import folders
from fedtd_fast.data.own.columns import Columns
from fedtd_fast.data.own.feature_file import FeatureFile
from fedtd_fast.data.own.graph import GraphWithIds, Parts, distinct_ids
from fedtd_fast.data.own.table_file import listed, open_table
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError


@dataclass
class NodeTables(FeatureFile, Columns, GraphWithIds):
    source_column: str = "source"
    target_column: str = "target"

    def read(self, config: Config) -> Graph:
        folder = folders.graph_folder(folders.path_of(config.dataset))
        node_file, edge_file = folders.one_file(folder, *folders.NODES), folders.one_file(folder, *folders.EDGES)
        with formats.reading(node_file):
            nodes = open_table(node_file, {"data.id_column": self.id_column})
            ids = distinct_ids(nodes, nodes.column(self.id_column, "data.id_column"))
            rows = self.rows_of(nodes, needs_labels=self.needs_labels)

        with formats.reading(edge_file):
            wanted = {"data.source_column": self.source_column, "data.target_column": self.target_column}
            links = open_table(edge_file, wanted)
            source, target = (links.column(name, setting) for setting, name in wanted.items())
            if source == target:
                raise InputError("data.source_column and data.target_column name the same column.")
            edges, dropped = self.edges_of(links, (source, target), ids, nodes)
        if others := [name for column, name in enumerate(links.header) if name and column not in (source, target)]:
            dropped.append(f"Edges carry no values, so these columns of {edge_file.name} are unused: {listed(others)}.")

        features, names = rows.features, rows.feature_names
        notes: list[str] = []
        if path := self.feature_path(folder):
            more, notes = self.features_in(path, ids)
            features = scipy.sparse.hstack([features, more], "csr") if names else more
            names += tuple(f"{path.stem}[{column}]" for column in range(more.shape[1] if names else 0))
        with formats.reading(node_file):
            lost = (*rows.dropped, *dropped)
            parts = Parts(len(ids), edges, features, rows.labels, rows.clients, ids, names, lost, tuple(notes))
            return self.assemble(parts)
