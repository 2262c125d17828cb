"""The actor co-occurrence graph of Pei et al., "Geom-GCN" (ICLR 2020). Linked nodes mostly differ in class."""

from pathlib import Path

import numpy as np
import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph, GraphSource
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import locations

URL = "https://raw.githubusercontent.com/graphdml-uiuc-jlu/geom-gcn/master/new_data/film"


class Actor(GraphSource):
    def read(self, config: Config) -> Graph:
        node_file = locations.fetch(config, "Actor/raw", "out1_node_feature_label.txt", URL)
        edge_file = locations.fetch(config, "Actor/raw", "out1_graph_edges.txt", URL)
        with formats.reading(node_file):
            rows = sorted((int(node), words, int(label)) for node, words, label in _rows(node_file))
            if [row[0] for row in rows] != list(range(len(rows))):
                raise InputError("its nodes are not numbered from 0 without gaps; it may be truncated.")
            entries = np.array([(node, int(word)) for node, words, _ in rows for word in set(words.split(","))])
            features = scipy.sparse.csr_array((np.ones(len(entries), np.float32), tuple(entries.T)))
        with formats.reading(edge_file):
            edges = np.array([(int(source), int(target)) for source, target in _rows(edge_file)]).T
        with formats.reading(node_file.parent):
            return Graph.from_arrays(edges, features, np.array([row[2] for row in rows]))


def _rows(path: Path) -> list[list[str]]:
    text = formats.read_bytes(path).decode()
    if not text.endswith("\n"):
        raise InputError("its last line is incomplete: it is truncated.")
    return [line.split("\t") for line in text.splitlines()[1:]]
