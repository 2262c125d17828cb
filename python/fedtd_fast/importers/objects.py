"""Graphs that are already in memory: PyTorch Geometric's `Data`, a list of them, and NetworkX graphs."""

import sys
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.sources import Graph, GraphSource, numbered
from fedtd_fast.errors import InputError
from fedtd_fast.importers.graphs.graph import OwnGraph, Parts, whole_numbers
from fedtd_fast.importers.graphs.networkx_graphs import NetworkX
from fedtd_fast.importers.graphs.pyg_graphs import PygGraphs, has_graph_labels
from fedtd_fast.importers.labels import Coded, class_numbers, texts_of
from fedtd_fast.importers.own_split import WAY_OUT, Given
from fedtd_fast.importers.tables import listed
from fedtd_fast.importers.tensors import array_of, matrix_of
from fedtd_fast.ops.graphs import Graphs


def reader_of_object(dataset: Any) -> type[GraphSource]:
    if _is(dataset, "networkx", "Graph"):
        return NetworkX
    if _is(dataset, "torch_geometric.data", "Data"):
        return Pyg
    if (
        isinstance(dataset, list | tuple)
        and dataset
        and all(_is(one, "torch_geometric.data", "Data") for one in dataset)
    ):
        return PygGraphs if has_graph_labels(dataset) else PygList
    hint = ""
    if _is(dataset, "torch_geometric.data", "Dataset"):
        if has_graph_labels(dataset):
            return PygGraphs
        hint = " Pass its graph, dataset[0]."
    raise InputError(
        "dataset must be a name or a path, a PyTorch Geometric Data or a list of them, or a NetworkX graph, but got a "
        f"{type(dataset).__name__}.{hint}"
    )


def _is(value: Any, module: str, name: str) -> bool:
    """Whoever holds such an object has imported its library already."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


@dataclass
class Pyg(OwnGraph):
    label_column: str = "y"
    """The attribute with the labels."""
    client_column: str = "client"
    """The attribute for `--partition natural`."""

    def read(self, config: Config) -> Graph:
        data = config.dataset
        edges, features, labels = self._arrays(data)
        clients = None
        if self.client_column in data or self.client_column != Pyg.client_column:
            clients = self.values_of_texts(
                texts_of(array_of(_attribute(data, self.client_column, "client"))), "clients"
            )
        coded = None if labels is None else self.classes_of_array(labels)
        split = self._split(data)
        unused = self._unused([data], self.client_column, *split.used)
        return self.assemble(Parts(data.num_nodes or 0, edges, features, coded, clients, dropped=unused, split=split))

    def _split(self, data: Any) -> Given:
        return self.split_of_arrays(data.keys(), lambda name: array_of(data[name]), data.num_nodes or 0)

    def _arrays(self, data: Any) -> tuple[np.ndarray, Any, np.ndarray | None]:
        if data.edge_index is None and ("adj_t" in data or "adj" in data):
            raise InputError("the Data object must hold its edges as edge_index.")
        edges = np.zeros((2, 0), int) if data.edge_index is None else whole_numbers(array_of(data.edge_index))
        features = None if data.x is None else self.checked(matrix_of(data.x), data.num_nodes)
        labelled = self.label_column in data or self.needs_labels
        return edges, features, array_of(_attribute(data, self.label_column, "label")) if labelled else None

    def _unused(self, graphs: Any, *used: str) -> tuple[str, ...]:
        names = {name for data in graphs for name in data.keys()}  # noqa: SIM118  (iterating gives pairs)
        names -= {"x", "edge_index", "num_nodes", self.label_column, *used}
        return (f"These attributes are unused: {listed(sorted(names))}.",) if names else ()


class PygList(Pyg):
    """Each graph is one client. A node's id is `client:node`."""

    client_each: ClassVar[bool] = True

    def read(self, config: Config) -> Graph:
        features: list[Any] = []
        edges, labels, sizes, splits, start = [], [], [], [], 0
        for number, data in enumerate(config.dataset):
            try:
                ends, matrix, classes = self._arrays(data)
                # Out of range, an edge would otherwise reach into the next client.
                Graphs.from_edge_index(ends, size := data.num_nodes or 0)
                classes = np.full(size, UNLABELLED) if classes is None else class_numbers(classes)
                if not size or classes.shape != (size,):
                    raise InputError(f"it has {size:,} nodes and labels of shape {classes.shape}, not one per node.")
                matrix = scipy.sparse.csr_array((size, 0), dtype=np.float32) if matrix is None else matrix
                if features and matrix.shape[1] != features[0].shape[1]:
                    raise InputError(
                        f"it has {matrix.shape[1]:,} features, but the first has {features[0].shape[1]:,}."
                    )
                splits.append(self._split(data))
                if (splits[-1].roles is None) != (splits[0].roles is None):
                    raise InputError(f"only one of it and the first has a split of its own.{WAY_OUT}")
            except InputError as error:
                raise InputError(f"dataset[{number}]: {error}") from error
            edges.append(ends.astype(np.int64) + start)
            features.append(matrix)
            labels.append(classes)
            sizes.append(size)
            start += size
        roles = [split.roles for split in splits if split.roles is not None]
        parts = Parts(
            start,
            np.concatenate(edges, axis=1),
            scipy.sparse.vstack(features, "csr"),
            self.classes_of_array(np.concatenate(labels)),
            Coded(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), numbered(len(sizes))),
            pa.array([f"{client}:{node}" for client, size in enumerate(sizes) for node in range(size)]),
            dropped=self._unused(config.dataset, *(name for split in splits for name in split.used)),
            split=replace(splits[0], roles=np.concatenate(roles)) if roles else Given(),
        )
        return self.assemble(parts)


def _attribute(data: Any, name: str, role: str) -> Any:
    if name not in data:
        raise InputError(f"the Data object has no {name!r} (data.{role}_column), only {listed(sorted(data.keys()))}.")
    return data[name]
