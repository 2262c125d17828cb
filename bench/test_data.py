"""Reading a graph and finding its communities, against the libraries that a script would call."""

import itertools

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.data.partitions.louvain import communities
from fedtd_fast.importers.named.gnn_benchmark import CS
from fedtd_fast.importers.named.synthetic import Synthetic


def test_reading_cs(race, data_root):
    from torch_geometric.io import read_npz

    config = Config(data_root=str(data_root))

    def check(ours, theirs):
        np.testing.assert_array_equal(ours.adjacency.nonzero(), theirs.edge_index)
        np.testing.assert_array_equal(ours.features.nonzero(), theirs.x.nonzero().T)

    race(lambda: CS().read(config), {"pyg": lambda: read_npz(str(CS().locate(config)))}, check=check)


def test_louvain(race, tmp_path, monkeypatch):
    import networkx as nx

    monkeypatch.setenv("FEDTD_CACHE", str(tmp_path))
    adjacency = Synthetic(nodes=10_000).read(Config()).adjacency
    graph = nx.from_scipy_sparse_array(adjacency)
    # A new seed for each call keeps the cache out of the timing.
    seeds = itertools.count()

    def check(ours, theirs):
        found = [set(np.flatnonzero(ours == number)) for number in np.unique(ours)]
        assert nx.community.modularity(graph, found) > nx.community.modularity(graph, theirs) - 0.01

    peer = {"networkx": lambda: nx.community.louvain_communities(graph, seed=0)}
    race(lambda: communities(adjacency, 1.0, next(seeds)), peer, check=check)
