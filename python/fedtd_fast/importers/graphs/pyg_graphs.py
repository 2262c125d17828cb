"""PyTorch Geometric's `Data` objects with one label each, in a list or a `Dataset`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.data.graph_sets import GraphSet
from fedtd_fast.data.sources import checked_features
from fedtd_fast.errors import InputError
from fedtd_fast.importers.graphs.graph_set import Members, OwnGraphSet
from fedtd_fast.importers.labels import Labelling, texts_of
from fedtd_fast.importers.tables import listed
from fedtd_fast.importers.tensors import array_of, matrix_of


def has_graph_labels(graphs: Any) -> bool:
    """The first graph of several nodes decides: on a lone node, the two kinds of label look the same."""
    first = next((data for data in graphs if (data.num_nodes or 0) > 1), None)
    return first is not None and "y" in first and array_of(first.y).size == 1


@dataclass
class PygGraphs(OwnGraphSet):
    client_column: str = "client"
    """The attribute for `--partition natural`."""

    def read(self, config: Config) -> GraphSet:
        graphs = list(config.dataset)
        parts = []
        for number, data in enumerate(graphs):
            try:
                parts.append(_parts(data))
            except InputError as error:
                raise InputError(f"dataset[{number}]: {error}") from error
        sizes, edges, features = zip(*parts, strict=True)
        widths = {number: matrix.shape[1] for number, matrix in enumerate(features) if sizes[number]}
        first = next(iter(widths.values()), 0)
        if other := next((number for number, width in widths.items() if width != first), None):
            raise InputError(f"dataset[{other}]: it has {widths[other]:,} features, but the first has {first:,}.")
        starts, clients = np.cumsum([0, *sizes[:-1]]), None
        if self.client_column in graphs[0] or self.client_column != PygGraphs.client_column:
            clients = Labelling().values_of_texts(texts_of(_values(graphs, self.client_column)), "clients")
            if clients.numbers.min() < 0:
                raise InputError(f"dataset[{clients.numbers.argmin()}]: its {self.client_column!r} is empty.")
        names = sorted({name for data in graphs for name in data.keys()})  # noqa: SIM118  (iterating gives pairs)
        split = self.split_of_arrays(names, lambda name: _values(graphs, name), len(graphs))
        used = {"x", "y", "edge_index", "num_nodes", self.client_column, *split.used}
        unused = [name for name in names if name not in used]
        members = Members(
            np.array(sizes),
            np.concatenate([ends + start for ends, start in zip(edges, starts, strict=True)], axis=1),
            scipy.sparse.vstack([features[number] for number in widths], "csr") if first else None,
            _labels(_values(graphs, "y")),
            split,
            clients,
            dropped=(f"These attributes are unused: {listed(unused)}.",) if unused else (),
        )
        return self.assemble(members)


def _parts(data: Any) -> tuple[int, np.ndarray, scipy.sparse.csr_array]:
    size = data.num_nodes or 0
    if data.edge_index is None and ("adj_t" in data or "adj" in data):
        raise InputError("it must hold its edges as edge_index.")
    edges = np.zeros((2, 0), int) if data.edge_index is None else array_of(data.edge_index)
    if edges.size and (edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu"):
        raise InputError(f"edge_index must be integers of shape [2, E], not {edges.dtype} of shape {edges.shape}.")
    if len(outside := edges[(edges < 0) | (edges >= size)]):
        raise InputError(f"an edge names node {outside[0]}, which is out of range for {size:,} nodes.")
    featureless = not size or data.x is None or np.shape(data.x) == (size, 0)
    features = scipy.sparse.csr_array((size, 0)) if featureless else checked_features(matrix_of(data.x), size)
    return size, edges.reshape(2, edges.size // 2).astype(np.int64), features


def _values(graphs: list[Any], name: str) -> np.ndarray:
    """The one value that each graph has under this name."""
    values = [array_of(data[name]).ravel() if name in data else np.zeros(0) for data in graphs]
    for number, value in enumerate(values):
        if len(value) != 1:
            raise InputError(f"dataset[{number}]: it has {len(value):,} values of {name!r}, but needs one.")
    return np.concatenate(values)


def _labels(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "bf":
        return values
    if len(wrong := np.flatnonzero(~(np.abs(values) < 2.0**63) | (values != np.floor(values)))):
        raise InputError(f"dataset[{wrong[0]}]: its label is {values[wrong[0]]:g}, but a class is a whole number.")
    return values.astype(np.int64)
