import networkx as nx
import numpy as np
import pytest
import torch

from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.partitions.metis import Metis
from fedtd_fast.errors import InputError


def metis(graph, clients, seed=0, **settings):
    adjacency, labels = nx.to_scipy_sparse_array(graph), np.zeros(len(graph), int)
    return Metis(**settings).deal(labels, clients, seed, item_bytes=1, adjacency=adjacency)


def named(clients):
    """Each client's nodes and edges by their numbers in the file, which `write_graph` puts in the features."""
    for client in (clients.select(number) for number in torch.arange(len(clients)).split(1)):
        names = client.features.to_dense()[:, 0].long() - 1
        yield client, names, {frozenset(edge) for edge in names[client.graph.edge_index()].T.tolist()}


def test_metis_finds_planted_parts():
    assert (np.ptp(metis(nx.ring_of_cliques(16, 6), 16).owner.reshape(16, 6), axis=1) == 0).all()


@pytest.mark.parametrize("graph", [nx.empty_graph(61), nx.star_graph(60), nx.gnp_random_graph(61, 0.05, seed=0)])
def test_metis_silently_gives_every_client_a_node(graph, capfd):
    for clients in (1, 2, 7, 15, 16, 40, 61):
        dealt = metis(graph, clients)
        assert sorted(dealt.items) == list(range(61))
        assert 1 <= np.diff(dealt.ptr).min() <= np.diff(dealt.ptr).max() <= 1.5 * 61 / clients + 1
    assert np.diff(metis(graph, 5, overlap=0.5).ptr).min() > 30
    assert capfd.readouterr() == ("", "")


def test_metis_keeps_pubmeds_edges_with_a_thousand_clients(build, data_root):
    data = build("pubmed", data_root=data_root, partition="metis", clients=1000)
    kept = len(data.clients.graph.neighbors) // 2
    assert kept >= 19_000
    assert data.edges_kept == pytest.approx(100 * kept / 44_324)


@pytest.mark.parametrize(
    "settings", [{}, {"partition__overlap": 0.2}, {"partition": "classes", "partition__classes": 1}]
)
@pytest.mark.parametrize("one_hop", [False, True])
def test_the_share_of_edges_kept_counts_each_edge_once(build, write_graph, settings, one_hop):
    graph = nx.gnm_random_graph(60, 150, seed=1)
    data = build(write_graph(list(graph.edges), 60), clients=2, partition__one_hop=one_hop, **settings)
    held = set().union(*(edges for *_, edges in named(data.clients)))
    assert data.edges_kept == pytest.approx(100 * len(held) / 150)


def test_one_hop_adds_unlabelled_neighbours_and_shows_training_no_test_node(build, write_graph):
    graph = nx.gnm_random_graph(80, 160, seed=2)
    path = write_graph(list(graph.edges), 80)
    plain, grown = (build(path, clients=4, partition__one_hop=choice).clients for choice in (False, True))
    tested = set()
    for (before, own, _), (after, names, edges) in zip(named(plain), named(grown), strict=True):
        assert names.tolist() == own.tolist() + sorted(nx.node_boundary(graph, own.tolist()))
        assert edges == set(map(frozenset, graph.edges(own.tolist())))
        assert after.labels.tolist() == before.labels.tolist() + [UNLABELLED] * (len(names) - len(own))
        assert torch.equal(after.roles[: len(own)], before.roles)
        tested |= set(own[before.has_role(Role.CLEAN_TEST)].tolist())
    trained_on = set().union(*(edges for *_, edges in named(grown.without_test())))
    assert trained_on == {frozenset(edge) for edge in graph.edges if not tested & set(edge)}


def test_one_hop_needs_a_graph():
    with pytest.raises(InputError, match="one_hop is for the nodes of one graph"):
        Metis(one_hop=True).deal(np.zeros(9, int), 2, 0, item_bytes=1)
