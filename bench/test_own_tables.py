"""Loading grows with the table: ten times the edges should take at most twelve times as long."""

import numpy as np
import pandas as pd
import pytest

from bench.ratios import Peer
from fedtd_fast.config import Config
from fedtd_fast.importers.federate import read_whole


def write_copies(folder, graph, copies, nodes):
    """Copies of a graph's edges, each on a random draw of the nodes, in random order and with text ids."""
    rng, edges = np.random.default_rng(0), np.stack(graph.adjacency.nonzero(), 1)
    ends = rng.permutation(np.concatenate([rng.permutation(nodes)[edges] for _ in range(copies)]))
    ids = np.array([f"n{node:06}" for node in range(nodes)], object)
    folder.mkdir()
    pd.DataFrame({"id": ids, "label": np.resize(graph.labels, nodes)}).to_csv(folder / "nodes.csv", index=False)
    pd.DataFrame(ids[ends], columns=["source", "target"]).to_csv(folder / "edges.csv", index=False)
    return Config(str(folder)), np.unique(ends[:, 0] * nodes + ends[:, 1])


# With ten times the ids as well, their hash table outgrows the processor's cache.
@pytest.mark.parametrize(("more_nodes", "goal"), [(1, 1), (10, None)], ids=["same nodes", "ten times the nodes"])
def test_ten_times_the_edges_of_physics(race, data_root, tmp_path, more_nodes, goal):
    physics = read_whole(Config("physics", str(data_root)))
    once, few = write_copies(tmp_path / "once", physics, 1, len(physics.labels))
    tenfold, many = write_copies(tmp_path / "tenfold", physics, 10, more_nodes * len(physics.labels))

    def check(*graphs):
        for graph, written in zip(graphs, (many, few), strict=True):
            source, target = graph.adjacency.nonzero()
            np.testing.assert_array_equal(source.astype(np.int64) * len(graph.labels) + target, written)

    allowed = {"12 x the time of Physics": Peer(lambda: read_whole(once), scale=12)}
    race(lambda: read_whole(tenfold), allowed, check=check, goal=goal)
