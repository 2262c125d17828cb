"""The citation graphs of Yang, Cohen and Salakhutdinov (ICML 2016)."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.sources import Graph, GraphSource
from fedtd_fast.data.splits import TEST
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import locations

URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
# The published split takes the first nodes for training and the next for validation.
TRAINING_PER_CLASS, VALIDATION_NODES = 20, 500


class Planetoid(GraphSource):
    paper: ClassVar[dict[str, Any]] = GraphSource.paper | {"largest_component": True}

    def read(self, config: Config) -> Graph:
        name = type(self).__name__
        paths = {
            part: locations.fetch(config, f"{name}/raw", f"ind.{name.lower()}.{part}", URL)
            for part in ("allx", "tx", "ally", "ty", "graph", "test.index")
        }
        rows = [_unpickled(paths[part], formats.pickled_csr) for part in ("allx", "tx")]
        one_hot = [_unpickled(paths[part], formats.pickled_array) for part in ("ally", "ty")]
        nodes, edges = _unpickled(paths["graph"], _edges)
        with formats.reading(paths["test.index"]):
            node_of_row = np.array(
                [*range(len(one_hot[0])), *map(int, formats.read_bytes(paths["test.index"]).split())]
            )
            if len(np.unique(node_of_row)) != sum(map(len, one_hot)) or np.ptp(np.r_[0, node_of_row]) >= nodes:
                raise InputError(f"it must list {len(one_hot[1]):,} distinct test nodes of the graph.")
        with formats.reading(paths["graph"].parent):
            # CiteSeer has nodes with neither features nor a label.
            labels = np.full(nodes, UNLABELLED)
            labels[node_of_row] = np.concatenate(one_hot).argmax(1)
            stacked = scipy.sparse.vstack(rows).tocoo()
            entries = stacked.data, (node_of_row[stacked.row].astype(np.int32), stacked.col)
            graph = Graph.from_arrays(edges, scipy.sparse.csr_array(entries, shape=(nodes, stacked.shape[1])), labels)
        if self.split != "given":
            return graph
        split, training = np.zeros(nodes, np.uint8), TRAINING_PER_CLASS * graph.classes
        split[:training], split[training : training + VALIDATION_NODES] = Role.TRAIN, Role.VALIDATION
        split[node_of_row[len(one_hot[0]) :]] = TEST
        return replace(graph, split=split)


class Cora(Planetoid): ...


class CiteSeer(Planetoid): ...


class PubMed(Planetoid): ...


def _unpickled(path: Path, convert: Callable[[Any], Any]) -> Any:
    with formats.reading(path):
        return convert(formats.unpickle(formats.read_bytes(path)))


def _edges(neighbors: dict[int, list[int]]) -> tuple[int, np.ndarray]:
    degrees = list(map(len, neighbors.values()))
    formats.check_size(16 * sum(degrees))
    sources = np.repeat(np.fromiter(neighbors, np.int64), degrees)
    return len(neighbors), np.stack([sources, np.fromiter(chain.from_iterable(neighbors.values()), np.int64)])
