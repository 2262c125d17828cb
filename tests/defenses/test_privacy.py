"""Differential privacy and secure aggregation."""

import math
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr
from torch_geometric.nn import GCN

import fedtd_fast
from fedtd_fast.about.entries import entries
from fedtd_fast.defenses import DEFENSES, ON_THE_SUM
from fedtd_fast.defenses.base import Defense, Mechanism
from fedtd_fast.defenses.dp import DP
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.privacy import Exposure, epsilon, statement
from tests.toy_graphs import toy_graphs

accounting = pytest.importorskip("dp_accounting")
USUAL = {"defense": "dp", "attack": "none", "rounds": 2, "local_epochs": 1, "device": "cpu", "eval_every": 0}


def federation(**options):
    return fedtd_fast.Federation(**USUAL | options)


def run(**options):
    return fedtd_fast.run(**USUAL | options)


def moves(played):
    """Each round's change of the model."""
    before = played.model
    for _ in played:
        yield played.model - before
        before = played.model


def exact_epsilon(deviation, delta):
    """Of the Gaussian mechanism with sensitivity 1 (Balle and Wang, ICML 2018)."""

    def excess(value):
        middle, half = value * deviation, 0.5 / deviation
        return ndtr(half - middle) - math.exp(value + log_ndtr(-half - middle)) - delta

    return 0 if excess(0) <= 0 else brentq(excess, 0, 1e6)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.floats(0.3, 100), st.integers(1, 2000), st.floats(1e-10, 1e-2), st.booleans())
def test_with_everyone_taking_part_epsilon_is_never_below_the_exact_one(noise, rounds, delta, local):
    exact = exact_epsilon(noise / math.sqrt(rounds) / (1 + local), delta)
    assert exact <= epsilon(Mechanism(noise, delta, local), Exposure(rounds, None if local else 1)) < 1.3 * exact + 0.1


def test_the_accountant_keeps_its_skipped_orders_to_itself(caplog):
    assert epsilon(Mechanism(1, 1e-5, False), Exposure(6, 0.3)) > 0 and not caplog.records


def test_a_run_states_the_epsilon_of_the_rounds_that_it_played():
    assert exact_epsilon(5 / math.sqrt(100), 1e-5) == pytest.approx(9.997, abs=1e-3)
    result = run(rounds=100, on_round=lambda _, record: record["round"] == 4, set={"defense.noise": 1})
    assert 9.997 < result.epsilon < 11
    assert any("seeded" in note for note in result.notes)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(("where", "deviation"), [("server", 20 / 10), ("client", 20 / math.sqrt(10))])
def test_the_noise_has_the_stated_deviation(where, deviation, secure):
    chosen = {"defense.where": where, "defense.noise": 40, "defense.bound": 0.5, "model.hidden": 128}
    first, second = moves(federation(secure_aggregation=secure, set=chosen))
    assert float(first.std()) == pytest.approx(deviation, rel=0.03)
    assert abs(float(torch.corrcoef(torch.stack([first, second]))[0, 1])) < 0.05


def test_clients_are_drawn_independently_and_an_empty_round_gets_noise():
    played, counts = federation(participation=0.15, rounds=60, set={"defense.noise": 30, "defense.bound": 0.01}), []
    for move in moves(played):
        counts.append(len(played.participants))
        assert float(move.std()) == pytest.approx(0.3 / 1.5, rel=0.1)
    assert 0 in counts and max(counts) > 2 and sum(counts) == pytest.approx(90, abs=25)
    event = accounting.PoissonSampledDpEvent(0.15, accounting.GaussianDpEvent(30))
    assert played.result().epsilon == accounting.rdp.RdpAccountant().compose(event, 60).get_epsilon(1e-5)


@pytest.mark.parametrize(
    ("chosen", "sensitivity"), [({"defense.where": "client"}, 2), ({"train.attacker_draw": "mean"}, 1)]
)
def test_a_fixed_number_of_participants_earns_no_credit_for_sampling(chosen, sensitivity):
    result = run(participation=0.3, rounds=8, set=chosen | {"defense.bound": 0.01})
    most = int(torch.tensor([record["clients"] for record in result.history]).flatten().bincount().max())
    exact = exact_epsilon(1 / math.sqrt(most) / sensitivity, 1e-5)
    assert most < 8 and exact <= result.epsilon < 1.15 * exact


def test_the_server_clips_after_tampering_unless_it_gets_only_the_sum():
    chosen = {"defense.noise": 0, "defense.bound": 0.1, "attack.scale": 1000}
    played = federation(attack="renyi", participation=0.5, set=chosen)
    move, rows = next(moves(played)), played.updates.columns(0, len(played.model))
    assert rows.norm(dim=1).max() > 100
    torch.testing.assert_close(move, (rows * (0.1 / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0) / 5)
    assert next(moves(federation(attack="renyi", secure_aggregation=True, set=chosen))).norm() > 1


@pytest.mark.parametrize("obeys", [True, False])
def test_attackers_may_skip_their_own_noise(obeys):
    played = federation(attack="renyi", set={"defense.where": "client", "defense.noise": 10, "attack.obeys": obeys})
    played.step()
    assert (played.updates.norms() > 100).tolist() == (obeys | ~played.adversary.flags).tolist()


@pytest.mark.parametrize("defense", ["fedavg", "prune+dp", "dp+crfl"])
def test_secure_aggregation_changes_no_honest_run(defense):
    plain, secure = (run(defense=defense, secure_aggregation=flag) for flag in (False, True))
    torch.testing.assert_close(plain.model, secure.model)
    assert plain.epsilon == secure.epsilon and (plain.epsilon is None) == (defense == "fedavg")


def test_a_client_that_adds_its_own_noise_hides_that_its_training_diverged():
    chosen = {"defense.where": "client", "defense.noise": 3, "train.optimizer": "sgd", "train.learning_rate": 1e30}
    played = federation(local_epochs=3, set=chosen)
    played.step()
    rows, result = played.updates.columns(0, len(played.model)), played.result()
    assert rows.std(1).tolist() == pytest.approx([3] * 10, rel=0.1)
    assert any("sent noise alone" in warning for warning in result.warnings)


@pytest.mark.parametrize("where", ["server", "client"])
@pytest.mark.parametrize(("name", "values"), [("noise", [0.1, 1]), ("noise", [1, 50]), ("bound", [0.5, 0.5])])
def test_settings_that_change_between_rounds_leave_no_epsilon(where, name, values):
    played = federation(set={"defense.where": where})
    for _, value in zip(played, values, strict=True):
        setattr(played.defense, name, value)
    result = played.result()
    assert result.epsilon is None and "during the run" in result.undefined["epsilon"]


def test_the_statement_rounds_epsilon_up_and_says_what_it_covers():
    central, local = (statement(1.00001, Mechanism(1, 1e-5, flag), Exposure(1)) for flag in (False, True))
    assert central.startswith("ε is 1.001 at") and "adding or removing" in central and "replacing" in local
    assert "standardise" in central


class BySize(DP):
    def mean_shares(self, sizes):
        return sizes / sizes.sum()


def with_batch_norm(features, classes):
    return GCN(features, 8, 2, classes, norm="batch_norm")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"defense": "flame+dp"}, "flame selects"),
        ({"defense": "dp+median"}, "median selects"),
        ({"defense": "fedtd+dp"}, "reports"),
        ({"defense": "crfl+dp"}, "before the noise"),
        ({"defense": "fedavg+dp", "set": {"defense.fedavg.by_size": True}}, "sizes"),
        ({"defense": BySize}, "overrides mean_shares"),
        ({"model": with_batch_norm}, "BatchNorm"),
        ({"model": with_batch_norm, "set": {"train.judge_statistics": True}}, "BatchNorm"),
        ({"set": {"train.warmup_rounds": 1}}, "warm-up"),
        ({"set": {"defense.noise": 0}}, "noise is 0"),
        ({"set": {"defense.noise": 1e-200}}, "too small"),
        ({"attack": "alie", "set": {"attack.knowledge": "updates"}}, "attackers see"),
    ],
)
def test_a_false_epsilon_is_withheld_with_its_reason(options, reason):
    result = run(rounds=1, **options)
    assert result.epsilon is None and reason in result.undefined["epsilon"]
    assert any(reason in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "options",
    [
        {"model": with_batch_norm, "set": {"train.personalize": "fedbn"}},
        {"set": {"train.server_optimizer": "adam", "train.personalize": "ditto"}},
        {"task": "links", "clients": 2},
        {"dataset": toy_graphs()},
    ],
)
def test_what_stays_on_clients_or_follows_the_noise_costs_nothing(options):
    assert run(rounds=1, **options).epsilon == epsilon(Mechanism(1, 1e-5, False), Exposure(1, 1))


def test_without_the_accountant_the_run_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    assert "fedtd-fast[privacy]" in run(rounds=1).undefined["epsilon"]


@pytest.mark.parametrize("name", DEFENSES.names())
def test_the_list_says_which_defenses_secure_aggregation_refuses(name):
    assert {entry.secure_aggregation.startswith("Yes") for entry in entries(name)} == {name in ON_THE_SUM}
    if name not in ON_THE_SUM:
        with pytest.raises(InputError, match=r"cannot work under secure aggregation: it needs .*(single|report)"):
            run(defense=name, secure_aggregation=True)


def test_the_controls_run_under_secure_aggregation_and_a_chain_is_checked_whole():
    @dataclass
    class Halving(Defense):
        def after_aggregate(self, round, before, after):
            return (before + after) / 2

    result = run(defense=Halving, attack="renyi", secure_aggregation=True, controls=True)
    assert result.controls["oracle"]["attacker_weight"] == 0 and any("no cryptography" in at for at in result.notes)
    with pytest.raises(InputError, match="'norm-clip' cannot work"):
        run(defense="norm-clip+dp", secure_aggregation=True)
