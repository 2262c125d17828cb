"""The `.npz` layout of Shchur, Mumme, Bojchevski and Günnemann, "Pitfalls of Graph Neural Network Evaluation"."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph, GraphSource
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import locations

URL = "https://github.com/shchur/gnn-benchmark/raw/master/data/npz"


@dataclass
class Published(GraphSource):
    """Word counts become 0 or 1, as in PyTorch Geometric."""

    file: ClassVar[str]
    paper: ClassVar[dict[str, Any]] = GraphSource.paper | {"row_normalize": True}

    binarize: bool = True
    """Positive features become 1."""

    def locate(self, config: Config) -> Path:
        return locations.fetch(config, f"{type(self).__name__}/raw", self.file, URL)

    def read(self, config: Config) -> Graph:
        path = self.locate(config)
        with formats.reading(path), formats.Npz(path) as arrays:
            adjacency = sparse_matrix(arrays, "adj")
            features = arrays["attr_matrix"] if "attr_matrix" in arrays else sparse_matrix(arrays, "attr")
            if adjacency.shape != (features.shape[0],) * 2:
                raise InputError(f"the adjacency has shape {adjacency.shape}, but the features {features.shape}.")
            graph = Graph.from_arrays(np.stack(adjacency.nonzero()), features, arrays["labels"])
        if self.binarize:
            graph.features.data[graph.features.data > 0] = 1
        return graph


class CS(Published):
    file = "ms_academic_cs.npz"


class Physics(Published):
    file = "ms_academic_phy.npz"


class Photo(Published):
    file = "amazon_electronics_photo.npz"


def sparse_matrix(arrays: formats.Npz, name: str) -> scipy.sparse.csr_array:
    return formats.checked_csr(*(arrays[f"{name}_{part}"] for part in ("data", "indices", "indptr", "shape")))
