"""The attackers written against guards: quiet, many-edged, adaptive and own-feature triggers, and inflated reports."""

import pytest
import torch

import fedtd_fast
from fedtd_fast import settings
from fedtd_fast.attacks.base import Attack, AttackSetup
from fedtd_fast.attacks.own_features import OwnFeatures
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.engine.federation import Federation

SMALL = {"clients": 5, "rounds": 15, "eval_every": 0, "device": "cpu", "data.nodes": 1000, "data.features": 64}


def triggered(attack, model, clients):
    attacked = clients.select(attack.setup.attackers)
    return attacked, attack.trigger(attacked, attacked.has_role(Role.ATTACK_TEST).nonzero().flatten(), model)


def test_volume_scales_the_trigger_at_test_time_only(client_graphs, graph_attack):
    clients = client_graphs()
    (loud, model), (quiet, _) = (graph_attack("renyi", clients, volume=volume) for volume in (1, 0.25))
    assert torch.equal(loud.poison(1, model).features.dense, quiet.poison(1, model).features.dense)
    rows = [triggered(attack, model, clients)[1].features.dense for attack in (loud, quiet)]
    assert len(rows[0]) and torch.equal(rows[0] / 4, rows[1])


@pytest.mark.parametrize("name", ["renyi", "opt-gdba"])
def test_each_attachment_gives_the_victim_an_edge(client_graphs, graph_attack, name):
    clients = client_graphs()
    graphs = triggered(*graph_attack(name, clients, attachments=3), clients)
    before, after = (graph.graph.degrees()[graph.has_role(Role.ATTACK_TEST)] for graph in graphs)
    assert torch.equal(after, before + 3)


def test_more_attachments_than_trigger_nodes_are_refused(client_graphs, graph_attack):
    with pytest.raises(fedtd_fast.InputError, match=r"attachments \(5\).*trigger_size \(4\)"):
        graph_attack("renyi", client_graphs(), attachments=5)


@pytest.mark.parametrize("defense", ["oracle", "prune"])
def test_an_adaptive_trigger_beats_a_defense_that_holds_the_fixed_one(defense):
    options = SMALL | {"defense": defense, "attack.features": "fixed"}
    options |= {"defense.threshold": 0.25} if defense == "prune" else {}
    fixed, adaptive = (fedtd_fast.run(**options | {"attack.adaptive": flag}) for flag in (False, True))
    assert adaptive.failure_rate < fixed.failure_rate - 50 and fixed.accuracy == adaptive.accuracy


@pytest.mark.parametrize("dense", [False, True])
def test_the_own_feature_trigger_adds_one_pattern_to_the_victims_alone(client_graphs, graph_attack, dense):
    clients, attack = client_graphs(dense=dense), settings.build(OwnFeatures, {"target": 1}, "attack")
    other, model = graph_attack("renyi", clients, features="fixed")
    attack.prepare(other.setup)
    clean, poisoned = attack.setup.clients, attack.poison(1, model)
    added = poisoned.features.to_dense() - clean.features.to_dense()
    victims = added.any(1)
    assert victims.sum() == len(other.chosen) and (poisoned.labels[victims] == 1).all()
    assert set(clean.graph.graph_of_node()[victims].tolist()) == {0, 2}
    assert torch.equal(poisoned.graph.edge_index(), clean.graph.edge_index())
    before, after = triggered(attack, model, clients)
    expected = before.features.to_dense() + before.has_role(Role.ATTACK_TEST)[:, None] * added[victims][0]
    torch.testing.assert_close(after.features.to_dense(), expected)


def test_the_own_feature_trigger_beats_ignoring_the_graph():
    options = SMALL | {"attack": "own-features", "attack.poison_base": "all"}
    blind, oracle = (fedtd_fast.run(**options, defense=name) for name in ("no-edges", "oracle"))
    assert blind.failure_rate < oracle.failure_rate - 30


def test_inflated_reports_are_the_attackers_alone():
    attack = Attack(report="inflate")
    attack.prepare(AttackSetup(None, torch.tensor([1]), 2, None, None, 0))
    reports = {"value": torch.tensor([0.5, 0.25]), "by class": torch.full((2, 2), 0.5)}
    forged = attack.forge(1, reports, torch.tensor([False, True]), None)
    assert forged["value"].tolist() == [0.5, 250] and forged["by class"].tolist() == [[0.5, 0.5], [500, 0]]


def test_a_push_changes_only_the_attackers_updates_and_raises_the_targets_bias():
    options = SMALL | {"defense": "fedtd-guard", "attack.features": "fixed", "attack.target": 2}
    rows = []
    for push in (0, 20):
        federation = Federation(Config.from_options(options | {"attack.push": push}))
        rows.append(federation.clients.train(1, federation.model, torch.arange(5)).updates.rows(torch.arange(5)))
    attacking = torch.isin(torch.arange(5), federation.attack.setup.attackers)
    torch.testing.assert_close(rows[0][~attacking], rows[1][~attacking])
    # With the target's probability near 0 its gradient is constant, so each of Adam's five steps is a whole one.
    raised = rows[1][attacking, federation.task.layout.head_bias.start + 2]
    torch.testing.assert_close(raised, torch.full_like(raised, 0.05), atol=1e-3, rtol=0)
