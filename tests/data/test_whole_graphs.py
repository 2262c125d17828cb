from dataclasses import replace

import pytest
import torch

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs


@pytest.fixture
def clients():
    """An edge and a lone node; nothing; a triangle and an edge. Node v's feature is v."""
    graph = Graphs.from_edge_index([[0, 3, 4, 5, 6], [1, 4, 5, 3, 7]], 8, [0, 3, 3, 8])
    roles = torch.tensor([Role.CLEAN_TEST, Role.TRAIN, Role.VALIDATION, Role.TRAIN], dtype=torch.uint8)
    features, starts = Features.from_dense(torch.arange(8.0)[:, None]), torch.tensor([0, 2, 3, 6, 8]).int()
    return WholeGraphs(graph, features, torch.arange(4).int(), roles, member_ptr=starts)


def test_rows_are_members(clients):
    assert (clients.ptr.tolist(), clients.owners().tolist()) == ([0, 2, 2, 4], [0, 0, 2, 2])
    assert clients.batch().tolist() == [0, 0, 1, 2, 2, 2, 3, 3]


def test_selecting_moves_whole_members(clients):
    chosen = clients.select(torch.tensor([2, 1, 0]))
    assert chosen.features.to_dense().flatten().tolist() == [3, 4, 5, 6, 7, 0, 1, 2]
    assert chosen.graph.neighbors.tolist() == [1, 2, 0, 2, 0, 1, 4, 3, 6, 5]
    assert (chosen.labels.tolist(), chosen.graph.ptr.tolist()) == ([2, 3, 0, 1], [0, 5, 5, 8])


def test_training_data_hold_no_test_graph(clients):
    training = clients.without_test()
    assert (training.labels.tolist(), training.ptr.tolist()) == ([1, 2, 3], [0, 1, 1, 3])
    assert training.features.to_dense().flatten().tolist() == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("starts", "cause"),
    [([0, 1, 3, 6, 8], "joins two graphs"), ([0, 3, 3, 6, 8], "a node in every"), ([0, 1, 2, 6, 8], "two clients")],
)
def test_members_must_be_graphs_of_one_client(clients, starts, cause):
    with pytest.raises(InputError, match=cause):
        replace(clients, member_ptr=torch.tensor(starts).int())
