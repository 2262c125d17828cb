"""`prune` and `no-edges`."""

import pytest
import torch

import fedtd_fast
from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.engine.federation import Federation
from fedtd_fast.models import guards
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

SMALL = {"clients": 3, "rounds": 2, "attack": "none", "data.nodes": 300, "data.features": 40, "device": "cpu"}


@pytest.mark.parametrize("seed", range(3))
def test_cosines_of_sparse_and_dense_rows_match_torch(seed):
    rng = torch.Generator().manual_seed(seed)
    sparse = torch.randn(20, 9, generator=rng) * (torch.rand(20, 9, generator=rng) < 0.25)
    features = Features.from_matrix(sparse).followed_by(Features.from_dense(torch.randn(6, 9, generator=rng)))
    first, second = torch.randint(26, (2, 200), generator=rng)
    rows = features.to_dense()
    with memory.limited_to(20_000):
        ours = features.cosines(first, second)
    torch.testing.assert_close(ours, torch.cosine_similarity(rows[first], rows[second]))


def test_prune_keeps_the_edges_between_similar_nodes():
    rows = torch.tensor([[1.0, 0], [1, 1], [0, 1], [0, 0]])
    graph = Graphs.from_edge_index(torch.tensor([[0, 1, 0, 2], [1, 2, 2, 3]]), 4)
    blank = torch.zeros(4, dtype=torch.int32)
    kept = guards.SimilarEnds(0.5).filtered(ClientGraphs(graph, Features.from_dense(rows), blank, blank.byte()))
    assert kept.graph.edge_index().tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]


def test_no_edges_is_fedavg_on_a_graph_that_has_none():
    ignoring, plain = (Federation(Config.from_options(SMALL | {"defense": name})) for name in ("no-edges", "fedavg"))
    plain.task.clients = plain.task.clients.with_edges(torch.zeros(2, 0, dtype=torch.long))
    ignoring.step(), plain.step()
    assert torch.equal(ignoring.model, plain.model)


def test_prune_with_the_lowest_threshold_is_fedavg():
    pruned = fedtd_fast.run(**SMALL, defense="prune", set={"defense.threshold": -1})
    assert pruned.accuracy == fedtd_fast.run(**SMALL, defense="fedavg").accuracy


def test_a_guard_survives_its_description():
    guard = guards.SimilarEnds(0.3)
    assert guards.restore(guards.describe(guard)) == guard
    with pytest.raises(fedtd_fast.InputError, match=r"guard\.threshold"):
        guards.restore({"name": "prune", "threshold": 7})
