"""A graph in one `.npz`: in the gnn-benchmark layout, or as arrays of edges, features and labels."""

import contextlib
from dataclasses import replace

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.data import formats
from fedtd_fast.data.own import folders
from fedtd_fast.data.own.graph import OwnGraph, Parts
from fedtd_fast.data.own.labels import Coded, texts_of
from fedtd_fast.data.own.table_file import listed
from fedtd_fast.data.readers.gnn_benchmark import sparse_matrix
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError

EDGES = ("adj_indptr", "edges", "edge_index")
FEATURES = ("attr_matrix", "attr_indptr", "node_features", "features", "x")
LABELS = ("labels", "node_labels", "target", "y")
CLIENTS = ("client", "clients", "node_clients")


class NpzGraph(OwnGraph):
    def read(self, config: Config) -> Graph:
        path = folders.path_of(config.dataset)
        with formats.reading(path), formats.Npz(path) as arrays:
            return self.assemble(self._parts(arrays))

    def _parts(self, arrays: formats.Npz) -> Parts:
        edge_name, feature_name, label_name, client_name = (
            next((name for name in names if name in arrays), "") for names in (EDGES, FEATURES, LABELS, CLIENTS)
        )
        for what, name, names in (("edges", edge_name, EDGES), ("labels", label_name or not self.needs_labels, LABELS)):
            if not name:
                raise InputError(f"its {what} must be named {' or '.join(names)}, but it has {listed(arrays.names())}.")
        features = None
        if feature_name:
            features = sparse_matrix(arrays, "attr") if feature_name == "attr_indptr" else arrays[feature_name]
        labels = _named(self.classes_of_array(arrays.texts(label_name)), arrays) if label_name else None
        clients = self.values_of_texts(texts_of(arrays.texts(client_name)), "clients") if client_name else None
        nodes = features.shape[0] if features is not None else len(labels.numbers) if labels else 0

        dropped = []
        if edge_name == "adj_indptr":
            adjacency = sparse_matrix(arrays, "adj")
            nodes = nodes or adjacency.shape[0]
            if adjacency.shape != (nodes, nodes):
                raise InputError(f"the adjacency has shape {adjacency.shape}, but there are {nodes:,} nodes.")
            edges = np.stack(adjacency.nonzero())
            if not np.isin(adjacency.data, (0, 1)).all():
                dropped.append("Edges carry no values, so the weights in adj_data are unused.")
        else:
            edges = arrays[edge_name]
            as_rows = edges.shape[1:] == (2,) and (edge_name == "edges" or len(edges) != 2)
            edges = edges.T if as_rows else edges if edges.size else np.zeros((2, 0), int)
        if unused := [name for name in arrays.names() if name not in arrays.asked_for]:
            dropped.append(f"These arrays are unused: {listed(unused)}.")
        return Parts(nodes, edges, features, labels, clients, dropped=tuple(dropped))


def _named(labels: Coded, arrays: formats.Npz) -> Coded:
    """Many published files hold their names as pickled objects, which are never loaded."""
    with contextlib.suppress(InputError):
        names = tuple(texts_of(arrays.texts("class_names")).to_pylist())
        if labels.names == tuple(map(str, range(len(labels.names)))) and len(set(names)) == len(labels.names):
            return replace(labels, names=names) if len(names) == len(labels.names) else labels
    return labels
