"""Whole graph federations: the round loop, the scorer, and what a seed promises."""

import statistics
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import fedtd_fast
from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.engine import selection
from fedtd_fast.engine.federation import Federation
from fedtd_fast.importers.federate import federate
from fedtd_fast.ops import Graphs
from fedtd_fast.ops.features import Features
from fedtd_fast.tasks.graphs.scoring import GraphScorer
from tests.toy_samples import Table, played, toy

SMALL = {"data.nodes": 400, "clients": 4, "rounds": 3}
QUICK_ATTACK = {"attack.generator_steps": 5}


def run(**options):
    return fedtd_fast.run(**SMALL | options)


def same_model(first, second):
    return all(torch.equal(value, second.model[name]) for name, value in first.model.items())


@dataclass
class Idle(GraphAttack):
    def poison(self, round, model):
        return self.setup.clients

    def trigger(self, clients, victims, model):
        return clients


@dataclass
class BrokenUpdates(Idle):
    def tamper(self, round, model, updates, mine):
        return updates.scaled(torch.where(mine, torch.inf, 1.0))


@dataclass
class BrokenReports(Idle):
    def forge(self, round, reports, mine, on_clean_data):
        return reports | {"estimate": reports["estimate"].masked_fill(mine[:, None], torch.nan)}


class PygGcn(nn.Module):
    def __init__(self, features, classes, normed):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.conv1, self.conv2 = GCNConv(features, 32), GCNConv(32, classes)
        self.norm = nn.LayerNorm(32) if normed else nn.Identity()

    def forward(self, x, edge_index):
        return self.conv2(self.norm(self.conv1(x, edge_index).relu()), edge_index)


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_one_seed_gives_the_same_bits_on_one_and_two_threads(protocol, tmp_path, monkeypatch):
    results = []
    for threads in (1, 2):
        monkeypatch.setenv("FEDTD_CACHE", str(tmp_path / str(threads)))
        results.append(run(threads=threads, protocol=protocol, **QUICK_ATTACK, **{"data.nodes": 3000}))
    assert same_model(*results)
    assert [{**r, "seconds": 0} for r in results[0].history] == [{**r, "seconds": 0} for r in results[1].history]


@pytest.mark.parametrize("defense", ["fedavg", "fedtd"])
def test_both_engines_and_a_users_pyg_module_reach_the_same_model(defense):
    options = {"attack": "none", "defense": defense, "train.optimizer": "adam", "train.weight_decay": 0.05}
    native, by_torch = (run(engine=engine, **options, **{"model.dropout": 0}) for engine in ("native", "torch"))
    start = Federation(Config.from_options(SMALL | options))
    module = PygGcn(start.task.layout.entries[0].shape[0], start.task.layout.classes, defense == "fedtd")
    module.load_state_dict(start.task.export(start.model))
    by_pyg = run(model=module, **options)
    assert (native.engine, by_torch.engine, by_pyg.engine) == ("native", "torch", "batched")
    torch.testing.assert_close(native.model, by_torch.model, atol=2e-4, rtol=0)
    torch.testing.assert_close(native.model, by_pyg.model, atol=2e-4, rtol=0)


def test_the_saved_model_scores_the_same_in_pyg():
    result, data = run(attack="none"), federate(Config.from_options(SMALL))
    clients, module = data.clients, PygGcn(data.clients.features.width, data.classes, normed=True)
    module.load_state_dict(result.model)
    right = module(clients.features.to_dense(), clients.graph.edge_index()).argmax(1) == clients.labels
    assert result.accuracy == pytest.approx(100 * right[clients.has_role(4)].double().mean().item())


def test_non_finite_updates_are_left_out_and_counted():
    broken, oracle = run(attack=BrokenUpdates, defense="fedavg"), run(attack=Idle, defense="oracle")
    assert broken.non_finite == 3 * len(broken.attackers) > 0
    assert broken.attacker_weight == 0
    torch.testing.assert_close(broken.model, oracle.model, atol=1e-4, rtol=0)


def test_non_finite_reports_are_left_out_and_counted():
    result = run(attack=BrokenReports, defense="fedtd")
    assert (result.non_finite, result.attacker_weight) == (3 * len(result.attackers), 0)


def test_the_model_stands_still_when_no_upload_is_finite():
    options = {"attack": BrokenUpdates, "defense": "fedavg", "malicious": 1}
    assert same_model(run(**options), run(**options, rounds=1))


@pytest.mark.parametrize("model", ["gcn", "sage", "gat"])
def test_clients_of_one_node_are_ordinary(model):
    result = run(clients=400, model=model, participation=0.5, **{"attack.features": "fixed"})
    assert result.non_finite == 0
    assert 100 < len(result.history[0]["clients"]) == len(result.history[0]["weights"]) < 160
    assert any("have no training data" in note for note in result.notes)
    assert sum(result.history[0]["weights"]) == pytest.approx(100)


def test_a_small_memory_budget_spills_and_changes_nothing_but_rounding():
    options = {"clients": 200, "attack": "none", "rounds": 1}
    torch.testing.assert_close(run(**options, memory_budget="2MB").model, run(**options).model, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("by_client", "accuracy"), [(False, 75), (True, 50)])
def test_scores_of_a_case_worked_by_hand(by_client, accuracy):
    graph = Graphs.from_edge_index(torch.zeros(2, 0, dtype=torch.long), 5, [0, 4, 5])
    predicted, labels, roles = [0, 1, 2, 0, 0], [0, 1, 2, 1, 1], [12, 12, 12, 1, 12]
    features = Features.from_dense(torch.tensor(predicted)[:, None])
    clients = ClientGraphs(graph, features, torch.tensor(labels).int(), torch.tensor(roles).byte())

    def predict(graphs, owners):
        assert (graphs.labels == -1).all()
        return graphs.features.dense[:, 0]

    scores, usual = (
        GraphScorer(clients, attack, torch.tensor([0]), by_client).score(None, predict)
        for attack in (Idle(count_target=True), Idle())
    )
    assert (usual.attack_success, usual.victims, scores.victims) == (0, 2, 3)
    assert scores.accuracy == accuracy
    assert scores.attack_success == scores.attack_success_with_target == pytest.approx(100 / 3)
    assert (scores.attack_success_without_target, scores.target_recall) == (0, 100)


@pytest.mark.parametrize(("malicious", "counts"), [(0.19, {1, 2}), (0.03, {0, 1}), (0.3, {3}), (0.97, {9, 10})])
def test_the_mean_share_of_attackers_is_the_one_asked_for(malicious, counts):
    attacks = selection.draw_attackers(100, malicious, seed=0)
    even, varying = (
        [int(attacks[selection.draw_participants(attacks, 10, 0, number, draw)].sum()) for number in range(1, 301)]
        for draw in ("mean", "random")
    )
    assert set(even) == counts and sum(even[:10]) == round(100 * malicious)
    assert selection.attackers_per_round(100, 10, int(attacks.sum()), "mean") == max(counts)
    assert len(set(varying)) > 2 and statistics.fmean(varying) == pytest.approx(10 * malicious, abs=0.2)


@pytest.mark.parametrize(("options", "share"), [({}, 19), ({"protocol": "paper"}, 10)])
def test_only_the_study_rounds_the_attackers_down(options, share):
    federation = toy(Table, attack="badnets", clients=100, participation=0.1, malicious=0.19, rounds=10, **options)
    assert played(federation).result().attacker_share == pytest.approx(share)


def test_a_stratified_round_has_seven_attackers_of_25():
    attacks = selection.draw_attackers(100, 0.3, seed=0)
    rounds = [selection.draw_participants(attacks, 25, 0, number, "floor") for number in range(40)]
    assert int(attacks.sum()) == 30
    assert {(len(ids.unique()), int(attacks[ids].sum())) for ids in rounds} == {(25, 7)}
    assert len(torch.cat(rounds).unique()) == 100


@pytest.mark.parametrize(
    ("options", "metric", "least", "most"),
    [
        ({"attack": "none"}, "accuracy", 70, 100),
        ({"attack": "none", "partition": "louvain"}, "accuracy", 78, 100),
        ({}, "failure_rate", 0, 45),
        ({"attack.features": "fixed", "defense": "oracle"}, "failure_rate", 75, 100),
    ],
)
def test_cora_learns_and_the_backdoor_works(data_root, options, metric, least, most):
    base = {"dataset": "cora", "data_root": data_root, "defense": "fedavg", "eval_every": 0}
    assert least <= statistics.mean(fedtd_fast.run(**base | options, seed=seed)[metric] for seed in range(3)) <= most
