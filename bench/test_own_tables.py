"""Loading grows with the table: ten times the edges may take at most twelve times as long."""

import numpy as np
import pandas as pd

from bench.ratios import Peer
from fedtd_fast.config import Config
from fedtd_fast.data.federate import read_whole


def write_copies(folder, graph, copies):
    """Disjoint copies of a graph, so that there are more ids to match as well as more edges."""
    nodes, edges = len(graph.labels), np.stack(graph.adjacency.nonzero(), 1)
    ids = np.array([f"n{node:06}" for node in range(copies * nodes)], object)
    ends = np.concatenate([edges + copy * nodes for copy in range(copies)])
    folder.mkdir()
    pd.DataFrame({"id": ids, "label": np.tile(graph.labels, copies)}).to_csv(folder / "nodes.csv", index=False)
    table = pd.DataFrame(ids[np.random.default_rng(0).permutation(ends)], columns=["source", "target"])
    table.to_csv(folder / "edges.csv", index=False)
    return Config(str(folder))


def test_ten_times_the_edges_of_physics(race, data_root, tmp_path):
    physics = read_whole(Config("physics", str(data_root)))
    once, tenfold = (write_copies(tmp_path / str(copies), physics, copies) for copies in (1, 10))

    def check(large, small):
        last = slice(-len(physics.labels), None)
        assert (small.adjacency != physics.adjacency).nnz == (large.adjacency[last, last] != physics.adjacency).nnz == 0
        assert large.adjacency.nnz == 10 * physics.adjacency.nnz

    allowed = {"12 times Physics": Peer(lambda: read_whole(once), scale=12)}
    race(lambda: read_whole(tenfold), allowed, check=check, goal=1)
