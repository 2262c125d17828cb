"""Work that is kept beside graphs is neither repeated, nor stale, nor kept for too long."""

import gc
import weakref

import torch

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.data.derived import derived
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs


def pair():
    graph = Graphs.from_edge_index(torch.tensor([[0], [1]]), 2)
    return ClientGraphs(graph, Features.from_dense(torch.ones(2, 3)), torch.zeros(2).int(), torch.zeros(2).byte())


@derived
def total(clients, factor):
    return factor * clients.features.dense.sum()


def test_it_follows_the_settings_and_writes_in_place():
    clients = pair()
    assert total(clients, 1) is total(clients, 1)
    assert total(clients, 2) == 12
    clients.features.dense[0] = 0
    assert total(clients, 2) == 6


def test_it_goes_with_the_graphs():
    result = weakref.ref(total(pair(), 1))
    gc.collect()
    assert result() is None
