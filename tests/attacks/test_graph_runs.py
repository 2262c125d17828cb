"""Graph attacks inside a federation."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import fedtd_fast
from fedtd_fast import cache
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import Defense, Needs, Verdict
from fedtd_fast.engine.federation import Federation

SMALL = {"clients": 5, "malicious": 0.4, "rounds": 3, "local_epochs": 1, "eval_every": 0, "data.nodes": 500}
SMALL |= {"train.test_nodes": "isolated"}
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_attack.py"


@dataclass
class Recorder(Defense):
    """Asks each client for its number of nodes, keeps what it is sent, and never changes the model."""

    needs = Needs.REPORTS

    def prepare(self, setup):
        super().prepare(setup)
        self.updates, self.reports = [], []

    def report(self, local):
        return {"nodes": local.clients.ptr.diff()[local.ids] + 1000.0 * local.ids}

    def aggregate(self, round):
        self.updates.append(round.updates.rows(torch.arange(SMALL["clients"])))
        self.reports.append(round.reports["nodes"])
        return Verdict(round.model)


def federation(**options):
    return Federation(Config.from_options(SMALL | {"defense": Recorder} | options))


def record(**options):
    """The updates and reports by round and client, and which clients attack."""
    run = federation(**({} if options.get("attack") == "none" else {"attack.features": "fixed"}) | options)
    while not run.finished:
        run.step()
    attacks = torch.isin(torch.arange(5), torch.tensor(run.result().attackers))
    return torch.stack(run.defense.updates), torch.stack(run.defense.reports), attacks


@pytest.mark.parametrize(("optimizer", "remembers"), [("adamw", False), ("adamw-kept", True)])
def test_only_attackers_differ_and_only_in_active_rounds_or_by_their_moments(optimizer, remembers):
    options = {"train.optimizer": optimizer}
    clean, _, _ = record(attack="none", **options)
    updates, _, attacks = record(**options | {"attack.first_round": 2, "attack.last_round": 2, "attack.scale": 3})
    assert torch.equal((updates != clean).any(2), torch.tensor([False, True, remembers])[:, None] & attacks)


def test_scale_multiplies_the_attackers_updates():
    (plain, _, attacks), (scaled, _, _) = record(), record(**{"attack.scale": -2.5})
    torch.testing.assert_close(scaled, plain * torch.where(attacks, -2.5, 1.0)[:, None])


@pytest.mark.parametrize("mode", ["honest", "clean", "mimic", "collude"])
def test_report_modes(mode):
    _, reports, attacks = record(**{"attack.report": mode})
    clean = (100 + 1000.0 * torch.arange(5)).expand(3, -1)
    assert torch.equal(reports[:, ~attacks], clean[:, ~attacks])
    if mode == "mimic":
        assert torch.isin(reports[:, attacks], clean[:, ~attacks]).all()
    else:
        # Six of a pool of twenty nodes each gain a trigger of four.
        true = clean[:, attacks] + 24
        assert torch.equal(reports[:, attacks], {"honest": true, "clean": true - 24, "collude": true[:, [0, 0]]}[mode])


def test_the_poison_does_not_depend_on_the_defense(monkeypatch, tmp_path):
    poisons = set()
    for defense in ("fedavg", "oracle", "fedtd"):
        monkeypatch.setenv("FEDTD_CACHE", str(tmp_path / defense))
        run = federation(defense=defense, **{"attack.generator_steps": 3})
        poisoned = run.attack.poison(1, run.model)
        poisons.add(cache.digest(poisoned.graph.edge_index(), poisoned.features.dense, poisoned.labels))
    assert len(poisons) == 1


def test_the_example_attack_plants_a_backdoor_that_the_oracle_keeps_out():
    options = SMALL | {"attack": f"{EXAMPLE}:RareWords", "attack.words": 20, "rounds": 15, "local_epochs": 5}
    undefended, oracle = (fedtd_fast.run(**options, defense=defense) for defense in ("fedavg", "oracle"))
    assert undefended.attack_success > oracle.attack_success + 30


@pytest.mark.parametrize(("attack", "features"), [("renyi", "fixed"), ("gta", "learned")])
def test_attacks_work_on_cora(data_root, attack, features):
    options = {"dataset": "cora", "data_root": str(data_root), "rounds": 30, "eval_every": 0, "defense": "fedavg"}
    result = fedtd_fast.run(**options, attack=attack, set={"attack.features": features, "attack.generator_steps": 100})
    assert result.failure_rate < 55 and result.accuracy > 68


@pytest.mark.parametrize("attack", ["ugba", "dpgba", "spear"])
def test_attacks_that_hide_succeed_on_cora_with_their_defaults(data_root, attack):
    options = {"dataset": "cora", "data_root": str(data_root), "partition": "louvain", "eval_every": 0}
    result = fedtd_fast.run(**options, attack=attack, defense="prune" if attack == "ugba" else "fedavg")
    assert result.attack_success > 80 and result.accuracy > 78
