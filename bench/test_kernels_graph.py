"""The graph kernels against libraries, each with its own structure already built.

The 10,000 small graphs reach every peer as one block-diagonal graph, which spares it 10,000 calls.
"""

import importlib.util
from functools import cached_property

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

from bench.limits import record_share
from fedtd_fast import ops

igraph = pytest.importorskip("igraph")
networkit = pytest.importorskip("networkit")
numba = pytest.importorskip("numba")

GOAL = 2


def large_graph(rng, nodes=300_000, edges=2_400_000):
    """Half of the edges stay within communities of 50, and close triangles. The rest have power-law degrees."""
    first = rng.integers(0, nodes, edges // 2)
    local = np.stack([first, first - first % 50 + rng.integers(0, 50, len(first))])
    distant = (nodes * rng.random((2, edges // 2)) ** 2).astype(np.int64)
    return ops.Graphs.from_edge_index(rng.permutation(nodes)[np.hstack([local, distant])], nodes)


def small_graphs(rng, count=10_000):
    """10 to 90 nodes each, with a mean degree near 6."""
    sizes = rng.integers(10, 91, count)
    ptr, owner = np.append(0, sizes.cumsum()), np.repeat(np.arange(count), 3 * sizes)
    return ops.Graphs.from_edge_index(ptr[owner] + rng.integers(0, sizes[owner], (2, len(owner))), ptr[-1], ptr)


class Forms:
    """One batch of graphs as each library holds it."""

    def __init__(self, graphs):
        self.ours, self.nodes = graphs, graphs.num_nodes
        self.offsets, self.neighbors = graphs.offsets.numpy(), graphs.neighbors.numpy()
        self.directed = graphs.edge_index().numpy()
        self.edges = np.ascontiguousarray(self.directed[:, self.directed[0] < self.directed[1]])
        self.scipy = scipy.sparse.csr_array((np.ones(len(self.neighbors)), self.neighbors, self.offsets))
        self.bytes = self.offsets.nbytes + self.neighbors.nbytes + 4 * self.nodes

    @cached_property
    def igraph(self):
        return igraph.Graph(self.nodes, self.edges.T)

    @cached_property
    def networkit(self):
        networkit.setNumberOfThreads(1)
        graph = networkit.Graph(self.nodes)
        graph.addEdges(tuple(self.edges))
        return graph


@pytest.fixture(scope="module", params=[large_graph, small_graphs], ids=["one large", "10,000 small"])
def graph(request):
    return Forms(request.param(np.random.default_rng(0)))


def scores_of(result):
    return np.array(result.scores() if hasattr(result, "scores") else result)


def test_clustering(graph, race, benchmark, capsys):
    in_igraph, in_networkit = graph.igraph, graph.networkit
    peers = {
        "igraph": lambda: in_igraph.transitivity_local_undirected(mode="zero"),
        "NetworKit": lambda: networkit.centrality.LocalClusteringCoefficient(in_networkit, turbo=True).run(),
    }

    def check(ours, theirs):
        np.testing.assert_allclose(ours, scores_of(theirs), rtol=1e-6)

    race(lambda: ops.clustering(graph.ours), peers, check=check, goal=GOAL)
    record_share(benchmark, capsys, moved=graph.bytes)


def passes_of_conjugate_gradients(graph):
    """How often the method must read the edges, by SciPy's version of it. A small graph stays in cache."""
    if graph.ours.num_graphs > 1:
        return 1
    degree, steps = np.diff(graph.offsets).clip(1.0), []
    system, inverse = scipy.sparse.diags_array(degree) - 0.85 * graph.scipy, scipy.sparse.diags_array(1 / degree)
    scipy.sparse.linalg.cg(system, np.ones(graph.nodes), rtol=1e-6, M=inverse, callback=steps.append)
    return len(steps)


def test_pagerank(graph, race, benchmark, capsys):
    in_igraph, in_networkit, owner = graph.igraph, graph.networkit, graph.ours.graph_of_node().numpy()
    # igraph has no tolerance to set. NetworKit's is the loosest power of ten that passes the check, which allows it
    # twenty times our error.
    tolerance = 1e-9 if graph.ours.num_graphs == 1 else 1e-10
    peers = {
        "igraph": lambda: in_igraph.pagerank(directed=False),
        "NetworKit": lambda: networkit.centrality.PageRank(in_networkit, 0.85, tolerance).run(),
    }

    def check(ours, theirs):
        rank = scores_of(theirs)
        np.testing.assert_allclose(ours, rank / np.bincount(owner, rank)[owner], rtol=2e-5)

    race(lambda: ops.pagerank(graph.ours), peers, check=check, goal=GOAL)
    record_share(benchmark, capsys, moved=graph.bytes * passes_of_conjugate_gradients(graph))


@numba.njit(fastmath=True, error_model="numpy")
def numba_deviations(offsets, neighbors):
    degree = offsets[1:] - offsets[:-1]
    out = np.zeros(len(degree), np.float32)
    for node in range(len(degree)):
        total = squares = 0
        for edge in range(offsets[node], offsets[node + 1]):
            value = np.int64(degree[neighbors[edge]])
            total += value
            squares += value * value
        if degree[node]:
            out[node] = np.sqrt(np.float32(degree[node] * squares - total * total)) / np.float32(degree[node])
    return out


def scipy_deviations(adjacency):
    degree = np.diff(adjacency.indptr).astype(np.float64)
    return np.sqrt(degree * (adjacency @ degree**2) - (adjacency @ degree) ** 2) / degree.clip(1)


def scatter_deviations(offsets, neighbors):
    from torch_scatter import segment_mean_csr

    values = offsets.diff().double().index_select(0, neighbors)
    return (segment_mean_csr(values * values, offsets) - segment_mean_csr(values, offsets) ** 2).clamp(min=0).sqrt()


def test_neighbor_degree_std(graph, race, benchmark, capsys):
    # Unsigned indices spare numba its test for negative ones.
    unsigned = graph.offsets.view(np.uint32), graph.neighbors.view(np.uint32)
    peers = {"numba": lambda: numba_deviations(*unsigned), "SciPy": lambda: scipy_deviations(graph.scipy)}
    if importlib.util.find_spec("torch_scatter"):
        offsets = torch.from_numpy(graph.offsets).long()
        peers["torch-scatter"] = lambda: scatter_deviations(offsets, graph.ours.neighbors)
    peers["numba"]()

    def check(ours, theirs):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-5)

    race(lambda: ops.neighbor_degree_std(graph.ours), peers, check=check, goal=GOAL)
    record_share(benchmark, capsys, moved=graph.bytes)
