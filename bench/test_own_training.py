"""A round with the user's own loss against a fused FedAvg round, and with their own module against the loop.

One thread, Louvain, no attack. A cost of at most 2.5 times the fused round's is a ratio of at least 0.4.
"""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from bench.ratios import Peer
from examples.fedprox import FedProx
from examples.moon import Moon
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import Defense
from fedtd_fast.defenses.fggp import FGGP
from fedtd_fast.engine.federation import Federation

SIZES = [("cora", 10), ("pubmed", 1000)]
SAMPLED_CLIENTS = 50
# Each trainer draws its own dropout, so their updates agree in direction only. tests/engine compares them without it.
LEAST_COSINE = 0.4


@dataclass
class Unsure(Defense):
    weight: float = 0.1

    def local_loss(self, step):
        entropy = -(step.logits.softmax(1) * step.logits.log_softmax(1)).sum(1)
        return -self.weight * step.mean_by_client(entropy)


@dataclass
class SmallUnits(Defense):
    weight: float = 0.01

    def local_loss(self, step):
        return self.weight * step.mean_by_client(step.hidden.square().sum(1))


class ThreeLayers(nn.Module):
    def __init__(self, features, classes, hidden=32):
        super().__init__()
        self.first, self.middle, self.last = (
            GCNConv(features, hidden),
            GCNConv(hidden, hidden),
            GCNConv(hidden, classes),
        )

    def forward(self, x, edge_index):
        for layer in (self.first, self.middle):
            x = functional.dropout(layer(x, edge_index).relu(), 0.5, self.training)
        return self.last(x, edge_index)


class Mixed(nn.Module):
    """Three kinds of layer, a norm and a skip link."""

    def __init__(self, features, classes, hidden=32, norm="batch"):
        super().__init__()
        self.first, self.middle = GCNConv(features, hidden), GATConv(hidden, hidden // 4, heads=4)
        self.norm = nn.BatchNorm1d(hidden) if norm == "batch" else nn.LayerNorm(hidden)
        self.last = SAGEConv(hidden, classes)

    def forward(self, x, edge_index):
        x = functional.dropout(self.norm(self.first(x, edge_index)).relu(), 0.5, self.training)
        return self.last(x + self.middle(x, edge_index).relu(), edge_index)


class Rounds:
    """Calling it plays the first `count` rounds again, from no state."""

    def __init__(self, data_root, dataset, clients, count=1, **others):
        options = {"data_root": data_root, "dataset": dataset, "clients": clients, "partition": "louvain"}
        options |= {"attack": "none", "defense": "fedavg", "eval_every": 0, "threads": 1, "device": "cpu"}
        options["train.optimizer"] = "adamw"
        self.federation, self._count = Federation(Config.from_options(options | others)), count
        self.start, self.engine = self.federation.model, self.federation.task.trainer.name

    def __call__(self):
        federation = self.federation
        federation.model, federation.history, federation.defense.state = self.start, [], {}
        for _ in range(self._count):
            federation.step()
        return federation.model

    def mean_update(self, ids):
        updates = self.federation.clients.train(1, self.start, ids).updates
        return updates.weighted_sum(torch.ones(len(ids)) / len(ids))


def sampled(clients):
    count = min(SAMPLED_CLIENTS, clients)
    return (2 * torch.arange(count) + 1) * clients // (2 * count)


def assert_alike(ours, loop, ids):
    assert (ours.engine, loop.engine) == ("batched", "torch")
    first, second = ours.mean_update(ids), loop.mean_update(ids)
    assert torch.cosine_similarity(first, second, dim=0) > LEAST_COSINE
    assert float(first.norm() / second.norm()) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("dataset", "clients"), SIZES)
@pytest.mark.parametrize(
    ("defense", "goal"), [(Unsure, 0.4), (SmallUnits, 0.4), (FGGP, 0.1), (FedProx, 0.4), (Moon, None)]
)
def test_own_loss(race, data_root, dataset, clients, defense, goal):
    # FGGP finds its neighbours once in so many rounds.
    count = FGGP.refresh if defense is FGGP else 1
    ours, fused = (Rounds(data_root, dataset, clients, count, defense=chosen) for chosen in (defense, "fedavg"))
    loop = Rounds(data_root, dataset, clients, defense=defense, engine="torch")
    assert fused.engine == "native"
    assert_alike(ours, loop, sampled(clients))
    race(ours, {"fused FedAvg": fused}, check=lambda model, _: bool((model - ours.start).norm() > 0), goal=goal)


@pytest.mark.parametrize(("dataset", "clients", "goal"), [("cora", 10, 3), ("pubmed", 1000, 15)])
@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_own_module(race, data_root, dataset, clients, goal, norm):
    """The loop trains evenly spaced clients only, and is charged for them all."""
    options, ids = {"model": Mixed, "model.norm": norm}, sampled(clients)
    ours, loop = (Rounds(data_root, dataset, clients, engine=engine, **options) for engine in ("auto", "torch"))
    peer = Peer(lambda: loop.mean_update(ids), scale=clients / len(ids), goal=goal)
    race(ours, {"loop": peer}, check=lambda *_: assert_alike(ours, loop, ids))


@pytest.mark.parametrize(("dataset", "clients"), SIZES)
@pytest.mark.parametrize("model", [ThreeLayers, Mixed])
def test_own_module_in_fused_rounds(race, data_root, dataset, clients, model):
    ours, fused = Rounds(data_root, dataset, clients, model=model), Rounds(data_root, dataset, clients)
    assert (ours.engine, fused.engine) == ("batched", "native")
    race(ours, {"fused FedAvg": fused}, check=lambda model, _: bool((model - ours.start).norm() > 0), goal=0.2)
