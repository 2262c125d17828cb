import networkx as nx
import numpy as np
import pytest
import torch

from fedtd_fast import ops
from fedtd_fast.errors import InputError


def tiny_clients(count):
    sizes = np.random.default_rng(0).integers(0, 9, count).tolist()
    return [nx.gnp_random_graph(size, 0.4, seed=seed) for seed, size in enumerate(sizes)]


FEDERATIONS = {
    "no clients": lambda: [],
    "no nodes": lambda: [nx.empty_graph(0)],
    "one node": lambda: [nx.empty_graph(1)],
    "no edges": lambda: [nx.empty_graph(5)],
    "around a vector": lambda: [nx.complete_graph(n) for n in (2, 3, 7, 8, 9, 15, 16, 17)],
    "around a warp": lambda: [nx.gnp_random_graph(n, 0.9, seed=n) for n in (31, 32, 33, 34)],
    "slow to mix": lambda: [nx.path_graph(101), nx.cycle_graph(8), nx.barbell_graph(6, 20)],
    "hub": lambda: [nx.wheel_graph(300), nx.empty_graph(0), nx.star_graph(257)],
    "isolated nodes": lambda: [nx.gnm_random_graph(97, 40, seed=1)],
    "tiny clients": lambda: tiny_clients(70),
}


def batch(clients, device="cpu"):
    ptr = np.cumsum([0, *map(len, clients)])
    edges = [
        np.array(client.edges, dtype=int).reshape(-1, 2) + first
        for client, first in zip(clients, ptr[:-1], strict=True)
    ]
    edge_index = torch.from_numpy(np.concatenate([np.empty((0, 2), int), *edges]).T).to(device)
    return ops.Graphs.from_edge_index(edge_index, ptr[-1], ptr)


def networkx_features(clients):
    rows = []
    for graph in clients:
        triangles, rank = nx.triangles(graph), nx.pagerank(graph, tol=1e-14, max_iter=1000)
        for node, degree in sorted(graph.degree):
            clustering = triangles[node] / max(degree * (degree - 1) / 2, 1)
            spread = np.std([graph.degree[other] for other in graph[node]] or [0])
            rows.append([degree, clustering, degree / max(len(graph) - 1, 1), rank[node], spread])
    return np.array(rows).reshape(-1, 5)


@pytest.mark.parametrize("name", FEDERATIONS)
def test_features_match_networkx(name, device):
    clients = FEDERATIONS[name]()
    graphs, expected = batch(clients, device), networkx_features(clients)
    np.testing.assert_allclose(ops.node_features(graphs).cpu(), expected, rtol=2e-6)
    np.testing.assert_allclose(ops.reference.node_features(graphs).cpu(), expected, rtol=1e-7)


@pytest.fixture(scope="module")
def mixed_clients():
    """One client that all threads share, among small ones."""
    return [*tiny_clients(20), nx.powerlaw_cluster_graph(9000, 3, 0.5, seed=0), nx.star_graph(40)]


@pytest.mark.native
def test_a_large_client_among_small_ones(mixed_clients):
    np.testing.assert_allclose(ops.node_features(batch(mixed_clients)), networkx_features(mixed_clients), rtol=2e-6)


def test_same_bits_at_any_thread_count(mixed_clients, at_thread_counts):
    graphs = batch(mixed_clients)
    at_thread_counts(lambda: ops.node_features(graphs))


@pytest.mark.native
def test_a_hub_past_sixteen_bits_by_hand():
    leaves = 70_000
    edges = np.stack([np.zeros(leaves, int), np.arange(1, leaves + 1)])
    star = ops.Graphs.from_edge_index(edges, leaves + 1)
    hub = (0.15 / (leaves + 1) + 0.85) / 1.85
    np.testing.assert_allclose(ops.pagerank(star)[:2], [hub, (1 - hub) / leaves], rtol=2e-6)
    closed = ops.Graphs.from_edge_index(np.concatenate([edges, [[1], [2]]], axis=1), leaves + 1)
    np.testing.assert_allclose(ops.clustering(closed)[:4], [2 / (leaves * (leaves - 1)), 1, 1, 0], rtol=1e-6)
    np.testing.assert_allclose(ops.neighbor_degree_std(closed)[1:4], [leaves / 2 - 1, leaves / 2 - 1, 0], rtol=1e-6)


@pytest.mark.parametrize("damping", [0.0, 0.5, 0.99])
def test_pagerank_with_other_damping(damping, device):
    graph = nx.gnm_random_graph(20, 18, seed=2)
    expected = list(nx.pagerank(graph, damping, tol=1e-14, max_iter=10_000).values())
    np.testing.assert_allclose(ops.pagerank(batch([graph], device), damping).cpu(), expected, rtol=2e-6)


@pytest.mark.parametrize("kernel", [ops.clustering, ops.pagerank, ops.neighbor_degree_std, ops.node_features])
def test_results_are_of_the_callers_kind(kernel):
    edges = np.array([[0, 1], [1, 2]])
    assert isinstance(kernel(ops.Graphs.from_edge_index(edges, 3)), np.ndarray)
    assert isinstance(kernel(ops.Graphs.from_edge_index(torch.from_numpy(edges), 3)), torch.Tensor)
    with pytest.raises(InputError, match="from_edge_index"):
        kernel(edges)


@pytest.mark.parametrize("damping", [-0.1, 1.0, float("nan")])
def test_bad_damping_is_refused(damping):
    with pytest.raises(InputError, match="damping"):
        ops.pagerank(batch([nx.path_graph(3)]), damping)


def test_every_instruction_set(instruction_set):
    graphs = batch([*FEDERATIONS["hub"](), *FEDERATIONS["around a warp"]()])
    np.testing.assert_allclose(ops.node_features(graphs), ops.reference.node_features(graphs), rtol=2e-6)


@pytest.mark.native
@pytest.mark.parametrize("leaves", [6400, 6600, 20_000, 65_535])
def test_hubs_near_the_limit_of_packed_sums(leaves):
    spokes = np.stack([np.repeat([0, 1, 2], leaves), np.tile(np.arange(3, leaves + 3), 3)])
    graphs = ops.Graphs.from_edge_index(np.hstack([spokes, [[3, 700], [4, 900]]]), leaves + 3)
    np.testing.assert_allclose(ops.neighbor_degree_std(graphs), ops.reference.neighbor_degree_std(graphs), rtol=1e-6)
