import json
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
import torch

from fedtd_fast import memory
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.graphs import Graphs

GRAPH_PARTITIONS = ["iid", "louvain", "dirichlet", "classes", "quantity"]
TEST = Role.CLEAN_TEST | Role.ATTACK_TEST


def names(clients):
    return clients.features.to_dense()[:, 0].long() - 1


def counts(clients, role):
    return ragged.count(clients.has_role(role), clients.ptr).tolist()


def tensors(federation):
    clients = federation.clients
    return [part.tolist() for part in (clients.ptr, clients.graph.neighbors, clients.labels, clients.roles)]


@pytest.mark.parametrize("overlap", [0, 0.2])
@pytest.mark.parametrize("partition", GRAPH_PARTITIONS)
def test_each_client_holds_the_subgraph_that_networkx_induces(build, write_graph, partition, overlap):
    whole = nx.gnm_random_graph(120, 500, seed=1)
    untidy = [*whole.edges, *list(whole.edges)[:9], (5, 5), *((v, u) for u, v in list(whole.edges)[:30])]
    clients = build(write_graph(untidy, 120), partition=partition, clients=6, partition__overlap=overlap).clients
    Graphs(clients.graph.offsets, clients.graph.neighbors, clients.ptr)
    assert torch.equal(clients.labels.long(), names(clients) % 3)
    assert np.bincount(names(clients).bincount(), minlength=7)[[1, 6]].tolist() == [120 - 120 * overlap, 120 * overlap]
    for client in range(6):
        own = clients.select(torch.tensor([client]))
        edges = names(own)[own.graph.edge_index()].T.tolist()
        assert sorted(map(tuple, edges)) == sorted(whole.subgraph(names(own).tolist()).to_directed().edges)


@pytest.mark.parametrize("partition", GRAPH_PARTITIONS)
def test_the_resolved_settings_repeat_the_run_and_another_seed_does_not(build, partition):
    first = build(partition=partition, protocol="paper", data__nodes=400)
    again = build(partition=partition, set=json.loads(json.dumps(first.settings)))
    other = build(partition=partition, set=first.settings, seed=1)
    assert all(name.endswith("seed") for name, value in first.settings.items() if value is None)
    assert tensors(first) == tensors(again) != tensors(other)
    assert (first.settings, first.notes) == (again.settings, again.notes)
    assert first.fingerprint == other.fingerprint != build(data__nodes=400, data__seed=1).fingerprint


def test_each_client_rounds_its_split_down(build):
    federation = build(data__nodes=2485)
    clients = federation.clients
    assert clients.ptr.diff().tolist() == [249] * 5 + [248] * 5
    assert counts(clients, Role.TRAIN) == [149] * 5 + [148] * 5
    assert counts(clients, Role.VALIDATION) == counts(clients, Role.CLEAN_TEST) == [49] * 10
    assert torch.equal(clients.has_role(Role.CLEAN_TEST), clients.has_role(Role.ATTACK_TEST))
    assert not federation.average_over_clients


def test_the_paper_measures_accuracy_on_the_lower_half_of_the_test_nodes(build):
    federation = build(data__nodes=2485, protocol="paper")
    assert federation.average_over_clients
    tested = federation.clients.roles[federation.clients.has_role(TEST)]
    assert tested.tolist() == ([Role.CLEAN_TEST] * 24 + [Role.ATTACK_TEST] * 25) * 10


def test_shares_are_settings(build):
    clients = build(data__nodes=1000, data__train_share=0.29, data__validation_share=0, data__test_share=0.1).clients
    assert [counts(clients, role) for role in (Role.TRAIN, Role.VALIDATION, TEST)] == [[29] * 10, [0] * 10, [10] * 10]


def test_clients_of_one_node_round_at_random(build):
    federation = build(clients=3000)
    assert federation.settings["data.rounding"] == "random"
    totals = [sum(counts(federation.clients, role)) for role in (Role.TRAIN, Role.VALIDATION, TEST)]
    assert totals == pytest.approx([1800, 600, 600], abs=90)


@pytest.mark.parametrize(("protocol", "leaks"), [("default", False), ("paper", True)])
def test_a_shared_node_has_one_role_unless_the_paper_says_otherwise(build, write_graph, protocol, leaks):
    federation = build(write_graph([], 300), partition__overlap=0.3, protocol=protocol)
    clients = federation.clients
    trained, tested = (set(names(clients)[clients.has_role(role)].tolist()) for role in (Role.TRAIN, TEST))
    assert bool(trained & tested) == leaks == any("inflated" in note for note in federation.notes)


@pytest.mark.parametrize("partition", GRAPH_PARTITIONS)
def test_unlabelled_nodes_have_no_role_and_no_edges_are_ordinary(build, write_graph, partition):
    labels = np.arange(200) % 4 - 1
    clients = build(write_graph([], 200, labels=labels), partition=partition, clients=4).clients
    assert clients.roles[clients.labels == UNLABELLED].tolist() == [Role.UNUSED] * 50
    assert clients.has_role(Role.TRAIN).sum() > 80


def test_largest_component_and_row_normalisation(build, write_graph):
    path = write_graph([(0, 1), *((v, v + 1) for v in range(4, 19))], 20)
    assert names(build(path, clients=1, data__largest_component=True).clients).tolist() == list(range(4, 20))
    rows = np.tile([[1, 3, 0], [0, 0, 0], [-1, 1, 0], [0, 0, 5]], (5, 1))
    scaled = build(write_graph([], 20, attr_matrix=rows), clients=1, data__row_normalize=True).clients.features
    assert scaled.to_dense()[:4].tolist() == [[0.25, 0.75, 0], [0, 0, 0], [-0.5, 0.5, 0], [0, 0, 1]]


def test_the_paper_prepares_each_dataset_in_its_own_way(build, data_root):
    cora, photo = (build(name, data_root=data_root, protocol="paper").clients for name in ("CORA", "Photo"))
    assert (len(cora.labels), len(photo.labels)) == (2485, 7650)
    assert cora.features.values.unique().tolist() == [1]
    torch.testing.assert_close(photo.features.to_dense().sum(1), torch.ones(7650))
    whole = build("cora", data_root=data_root, protocol="paper", data__largest_component=False)
    assert len(whole.clients.labels) == 2708


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "Pubmd"}, "Did you mean 'pubmed'"),
        ({"dataset": __file__}, "must end in .npz"),
        ({"dataset": "no/such/folder"}, "no such file or folder"),
        ({"dataset": "absent.npz"}, "absent.npz: No such file"),
        ({"dataset": 3}, "a name or a path"),
        ({"dataset": "cora", "data_root": "no/such/folder"}, "is not a folder"),
        ({"partition": "luvain"}, "Did you mean 'louvain'"),
        ({"partition": "noise"}, "does not work on graph data"),
        ({"dataset": "mnist", "partition": "louvain"}, "does not work on image data"),
        ({"data__node": 5}, "Did you mean 'data.nodes'"),
        ({"partition__overlap": 1}, "partition.overlap"),
        ({"clients": 3001}, "more clients"),
        ({"clients": 1000, "data__rounding": "down"}, "no client has a test node"),
        ({"clients": 3000, "data__test_split": "halves"}, "two test nodes"),
        ({"data__train_share": 0.7}, "add up to 1.1"),
        ({"data__nodes": 10**8}, "past 1,000,000,000"),
        ({"data__nodes": 5}, "must be at least"),
    ],
)
def test_mistakes_are_named(build, options, message):
    with pytest.raises(InputError, match=message):
        build(**options)


def test_data_may_pass_a_small_budget_but_not_the_free_memory(build, monkeypatch):
    monkeypatch.setattr(memory, "default_budget", lambda device: 10**7)
    with memory.limited_to(1000):
        assert len(build().clients) == 10
    with pytest.raises(InputError, match="copying 1,500 nodes to 1,000 clients"):
        build(clients=1000, partition__overlap=0.5)


def test_listing_names_imports_nothing_heavy():
    code = "import sys, fedtd_fast.importers as i; i.DATASETS.names(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
