"""The server's step, on rounds worked by hand and against torch's optimisers."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Acts, Defense, Verdict
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.engine.federation import Federation
from fedtd_fast.engine.server import Server, Upload
from fedtd_fast.models.layout import Layout
from fedtd_fast.training.server_optimizer import ServerOptimizer
from fedtd_fast.updates import DenseUpdates
from tests.toy_samples import Table, played, toy

# A weight and a bias, then a running mean and a running variance.
LAYOUT, FIRST = Layout.of(nn.BatchNorm1d(1), 2), torch.tensor([1.0, 0.0, 0.0, 1.0])
GRAPH = {"data.nodes": 200, "attack": "none", "clients": 3, "rounds": 3, "local_epochs": 1}


@dataclass
class Given(Defense):
    weights: object = None
    restart: bool = False

    def aggregate(self, round):
        return Verdict(super().aggregate(round).model, self.weights, restart=self.restart)


def server_of(defense, **optimizer):
    return Server(Chain([defense]), ServerOptimizer(**optimizer), LAYOUT.without_statistics(), FIRST)


def step(server, model, updates, statistics=None):
    updates, ids = torch.as_tensor(updates, dtype=torch.float32), torch.arange(len(updates))
    return server.step(
        1, model, Upload(ids, ids + 1, DenseUpdates(updates), {}, statistics and torch.tensor(statistics))
    )


@pytest.mark.parametrize(("weights", "expected"), [(None, [3, 4]), ([3.0, 0, 1, 9], [2, 3]), ([0.0, 0, 0, 1], [0, 1])])
def test_statistics_come_from_weighted_clients_with_finite_values(weights, expected):
    server = server_of(Given(weights and torch.tensor(weights)), server_rate=2)
    updates = [[1, 1]] * 4 + [[torch.nan, 0]]
    decision = step(server, FIRST, updates, [[1.0, 2], [3, 4], [5, 6], [torch.inf, 1], [99, 99]])
    assert decision.model.tolist() == [3, 2, *expected]
    assert decision.judged.tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_is_torchs_on_the_negated_mean_update(momentum):
    server = server_of(Defense(), server_rate=0.7, server_momentum=momentum)
    model, theirs = FIRST, FIRST[:2].clone()
    optimizer = torch.optim.SGD([theirs], 0.7, momentum)
    for updates in torch.randn(6, 3, 2, generator=torch.Generator().manual_seed(0)):
        model, theirs.grad = step(server, model, updates).model, -updates.mean(0)
        optimizer.step()
        torch.testing.assert_close(model[:2], theirs)


def test_adam_is_the_papers():
    server, model = server_of(Defense(), server_optimizer="adam"), FIRST
    x, m, v = np.array([1.0, 0]), 0, 1e-6
    for change in np.random.default_rng(0).normal(0, 0.01, (6, 2)):
        m, v = 0.9 * m + 0.1 * change, 0.99 * v + 0.01 * change**2
        x, model = x + 0.01 * m / (v**0.5 + 1e-3), step(server, model, change[None]).model
        np.testing.assert_allclose(model[:2], x, rtol=1e-4)


def test_a_round_that_overflows_the_optimiser_changes_nothing():
    server = server_of(Defense(), server_optimizer="adam")
    decision = step(server, FIRST, [[1e30, 0]])
    assert decision.model is FIRST and not decision.judged.any() and not server.state


def test_a_restart_resets_the_statistics_and_the_optimiser():
    server = server_of(defense := Given(), server_momentum=0.5)
    model = step(server, FIRST, [[1, 1]], [[5.0, 6]]).model
    defense.restart = True
    assert step(server, model, [[-1, -1]], [[7.0, 8]]).model.tolist() == FIRST.tolist() and not server.state


@pytest.mark.parametrize("kind", ["graph", "table"])
def test_the_optimiser_acts_on_every_kind_of_data_and_is_checkpointed(kind):
    def federation(settings):
        return toy(Table, settings, rounds=3) if kind == "table" else Federation(Config.from_options(GRAPH | settings))

    plain, doubled = federation({}), federation({"train.server_rate": 2})
    first = plain.model
    plain.step(), doubled.step()
    torch.testing.assert_close(doubled.model - first, 2 * (plain.model - first))

    whole, resumed = (federation({"train.server_optimizer": "adam"}) for _ in range(2))
    whole.step()
    resumed.restore(whole.state(), whole.history)
    assert torch.equal(played(whole).model, played(resumed).model)


def test_a_method_with_no_global_model_says_that_it_has_no_server_optimiser():
    options = GRAPH | {"defense": "fedgta", "rounds": 1}
    plain, asked = (played(Federation(Config.from_options(options | more))) for more in ({}, {"train.server_rate": 2}))
    assert torch.equal(plain.model, asked.model) and "was not used" in asked.result().notes[-1]


def test_where_defenses_act():
    class Declared(DEFENSES.load("median")):
        acts = Acts.ON_CLIENTS

    class Child(Declared):
        def guard(self): ...

    assert DEFENSES.load("median").acts == Acts.ON_SERVER
    assert DEFENSES.load("fedtd-guard").acts == Acts.ON_CLIENTS | Acts.ON_SERVER | Acts.IN_PREDICTION
    assert (Declared.acts, Child.acts) == (Acts.ON_CLIENTS, Acts.ON_CLIENTS | Acts.ON_SERVER | Acts.IN_PREDICTION)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", ["first layer", "output layer", "report"])
@pytest.mark.parametrize(
    "options",
    [
        {"defense": "fedtd", "defense.gamma": 1e6},
        {"defense": "fedtd-guard"},
        {"defense": "fedtd-guard", "defense.median_head": True},
    ],
    ids=str,
)
def test_a_rule_keeps_no_trace_of_a_bad_upload(options, spoiled, bad):
    federations = [Federation(Config.from_options(GRAPH | options | {"clients": 4, "device": "cpu"})) for _ in range(2)]
    ours, theirs = (federation.server for federation in federations)
    model, ids = federations[0].model, torch.arange(4)
    upload = federations[0].clients.train(1, model, ids)
    rows, reports = upload.updates.rows(ids), dict(upload.reports)
    if spoiled == "report":
        reports["homophily"] = reports["homophily"].index_fill(0, ids[3], bad)
    else:
        rows[3, 0 if spoiled == "first layer" else -1] = bad
    decision = ours.step(1, model, Upload(ids, upload.sizes, DenseUpdates(rows), reports))
    others = Upload(
        ids[:3], upload.sizes[:3], DenseUpdates(rows[:3]), {name: values[:3] for name, values in reports.items()}
    )
    assert decision.judged.tolist() == [True, True, True, False]
    assert torch.equal(decision.model, theirs.step(1, model, others).model)
    torch.testing.assert_close(*(federation.defense.state for federation in federations), equal_nan=True)
