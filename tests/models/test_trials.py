"""Trials leave a user's module as it was, and refuse one that remembers its inputs."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch_geometric.nn import GINEConv, SAGEConv

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.config import Config
from fedtd_fast.importers.federate import federate
from fedtd_fast.models import own
from fedtd_fast.models.own_graph_net import OwnGraphNet
from tests.toy_samples import Table, played, toy

TINY = {"clients": 2, "rounds": 2, "attack": "none", "defense": "fedavg", "device": "cpu"}
TINY |= {"data.nodes": 120, "data.classes": 3, "data.features": 12, "data.words": 4}
OUTSIDE = {}


class Summing(nn.Module):
    """`recall(self, x, edges)` chooses the edges that it sums over."""

    shared = {}  # noqa: RUF012

    def __init__(self, recall):
        super().__init__()
        self.linear, self.recall = nn.LazyLinear(3), recall
        self.kept, self.table, self.helper = None, {}, SimpleNamespace(table={})
        self.register_buffer("buffer", None)

    def forward(self, x, edge_index):
        source, target = self.recall(self, x, edge_index)
        rows = self.linear(x)
        return rows.index_add(0, target, rows[source])


def in_attribute(name, when=lambda self, x: True):
    def recall(self, x, edges):
        if getattr(self, name) is None and when(self, x):
            setattr(self, name, edges)
        return edges if getattr(self, name) is None else getattr(self, name)

    return recall


MEMORIES = {
    "attribute": in_attribute("kept"),
    "buffer": in_attribute("buffer"),
    "by size": lambda self, x, edges: self.table.setdefault(edges.shape, edges),
    "helper": lambda self, x, edges: self.helper.table.setdefault(len(x), edges),
    "class": lambda self, x, edges: self.shared.setdefault(len(x), edges),
    "global": lambda self, x, edges: OUTSIDE.setdefault("edges", edges),
    "in training": in_attribute("kept", lambda self, x: self.training),
}


@pytest.mark.parametrize("place", MEMORIES)
def test_a_module_that_remembers_a_graph_is_refused(place):
    with pytest.raises(InputError, match="remembers a graph"):
        fedtd_fast.run(**TINY, model=lambda: Summing(MEMORIES[place]))


def test_so_is_one_that_remembers_only_large_graphs():
    net = OwnGraphNet(Summing(in_attribute("kept", lambda self, x: len(x) > 30)), 12, 3)
    with pytest.raises(InputError, match="remembers a graph"):
        net.require_no_memory(federate(Config.from_options(TINY)).clients)


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_a_cache_that_is_renewed_trains_like_none(engine):
    def renewed(self, x, edges):
        if self.kept is not edges:
            self.kept = edges
        return self.kept

    plain, cached = (
        fedtd_fast.run(**TINY, engine=engine, model=lambda recall=recall: Summing(recall)).model
        for recall in (lambda self, x, edges: edges, renewed)
    )
    torch.testing.assert_close(cached, plain, atol=0, rtol=0)


class Counting(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.linear, self.norm, self.sizes = nn.Linear(features, classes), nn.BatchNorm1d(classes), []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, edge_index=None):
        self.calls += 1
        self.sizes.append(len(x))
        return self.norm(self.linear(x))


def test_no_trial_leaves_a_trace():
    module = Counting(12, 3)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    OwnGraphNet(module, 12, 3).require_no_memory()
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.sizes == []


def test_a_lazy_layer_keeps_the_bias_that_its_first_call_gave_it():
    tried, plain = SAGEConv(-1, 3), SAGEConv(-1, 3)
    with own.seeded(0):
        inputs = OwnGraphNet(tried, 12, 3).trial_graph()
    with own.seeded(0):
        plain(*inputs)
    torch.testing.assert_close(tried.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_saved_buffers_hold_nothing_from_a_trial(tmp_path):
    assert fedtd_fast.run(**TINY, model=Counting, out=tmp_path).model["calls"] == 0
    assert fedtd_fast.load_model(tmp_path, Counting).net.module.calls == 0
    assert played(toy(Table, {"data.count": 60}, model=Counting, clients=2)).result().model["calls"] == 0


def test_a_module_that_remembers_a_batch_is_refused():
    class Centred(nn.Linear):
        centre = None

        def forward(self, x):
            self.centre = x.mean(0) if self.centre is None else self.centre
            return super().forward(x - self.centre)

    with pytest.raises(InputError, match="remembers a batch"):
        toy(Table, {"data.count": 60}, model=lambda columns, classes: Centred(columns, classes), clients=2)


class FromData(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.conv = GINEConv(nn.Linear(features, classes), edge_dim=2)

    def forward(self, data):
        return self.conv(data.x, data.edge_index, data.edge_attr)


class FromArgument(FromData):
    def forward(self, x, edge_index, edge_attr):
        return self.conv(x, edge_index, edge_attr)


@pytest.mark.parametrize("model", [FromData, FromArgument])
def test_the_message_says_that_edge_attr_is_never_passed(model):
    with pytest.raises(InputError, match="edge_attr is never passed to a model"):
        fedtd_fast.run(**TINY, model=model)
