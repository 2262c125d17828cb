"""Whole federations under `device="cuda"`: on a real GPU, or with `pytest --mock-gpu` on a mock one."""

from collections import Counter
from unittest import mock

import pytest
import torch

import fedtd_fast
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.engine.federation import Federation
from fedtd_fast.ops.fused.plan import JobPlan
from tests.shim import mock_gpu
from tests.toy_graphs import toy_graphs
from tests.toy_samples import TABLE_TRIGGER, Images, Table, played, toy

TINY = {"clients": 7, "malicious": 0.15, "rounds": 2, "local_epochs": 1, "attack": "none", "defense": "fedavg"}
TINY |= {"data.nodes": 140, "data.classes": 3, "data.features": 12, "data.words": 4}
NODES = TINY | {"attack": "renyi", "attack.features": "fixed"}
WHOLE_GRAPHS = {"dataset": toy_graphs(40), "clients": 3, "malicious": 0.3, "rounds": 2, "local_epochs": 1}
WHOLE_GRAPHS |= {"attack": "renyi"}
ROUNDS = {f"{name} on nodes": NODES | {"defense": name} for name in ("fedavg", "fedtd", "fedtd-guard")}
ROUNDS |= {f"{name} on whole graphs": WHOLE_GRAPHS | {"defense": name} for name in ("fedavg", "fedtd")}
ROUNDS["fedtd-guard with a jury"] = NODES | {"defense": "fedtd-guard", "clients": 10, "data.features": 40}
# torch draws other masks on a GPU. The fused trainer does not.
NO_DROPOUT = {"model.dropout": 0}
SETTINGS = {
    "fedtge": {"rounds": 1},
    "fldetector": {"defense.window": 1, "defense.warm_up": 2, "rounds": 3},
}


def for_graphs(registry):
    return [name for name in registry.names() if "graph" in registry.load(name).kinds and name != "none"]


def run(gpu, **options):
    result = fedtd_fast.run(**TINY | options, device="cuda")
    assert result.device == str(gpu) and result.non_finite == 0
    assert 0 <= result.accuracy <= 100
    return result


def assert_same_run(ours, on_cpu):
    # Where a gradient is as small as its rounding error, Adam's step of 0.01 may go either way.
    gaps = torch.cat([(ours.model[name] - values).abs().flatten() for name, values in on_cpu.model.items()])
    assert gaps.float().quantile(0.99) < 1e-4
    for record, expected in zip(ours.history, on_cpu.history, strict=True):
        assert record["clients"] == expected["clients"]
        assert record["weights"] == pytest.approx(expected["weights"], rel=1e-3)
    # One prediction may tip.
    assert ours.accuracy == pytest.approx(on_cpu.accuracy, abs=5)


@pytest.mark.parametrize("model", ["gcn", "sage", "gat", "gin"])
@pytest.mark.parametrize("data", [NODES, WHOLE_GRAPHS], ids=["nodes", "whole graphs"])
def test_fedtd_agrees_with_the_cpu_and_repeats_itself(gpu, model, data):
    options = data | {"model": model, "defense": "fedtd", "protocol": "paper"}
    first, second = (fedtd_fast.run(**options, device="cuda") for _ in range(2))
    assert first.engine == "native" and first.device == str(gpu)
    torch.testing.assert_close(first.model, second.model, atol=0, rtol=0)
    assert_same_run(first, fedtd_fast.run(**options, device="cpu"))


@pytest.mark.parametrize("case", [case for case in ROUNDS if "fedtd on" not in case])
def test_other_rules_agree_with_the_cpu(gpu, case):
    options = ROUNDS[case] | {"participation": 0.6, "train.optimizer": "sgd"}
    runs = (fedtd_fast.run(**options, device=device) for device in ("cuda", "cpu"))
    assert_same_run(*runs)


@pytest.mark.parametrize(
    ("source", "model", "settings"),
    [(Images, "mlp", NO_DROPOUT), (Images, "cnn", {}), (Table, "mlp", NO_DROPOUT | TABLE_TRIGGER)],
)
def test_images_and_tables_agree_with_the_cpu(gpu, source, model, settings, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = settings | {"data.count": 120}
    federations = (toy(source, settings, model=model, attack="badnets", device=device) for device in ("cuda", "cpu"))
    assert_same_run(*(played(federation).result() for federation in federations))


@pytest.mark.parametrize("defense", for_graphs(DEFENSES))
def test_every_defense_runs(gpu, defense):
    run(gpu, defense=defense, **SETTINGS.get(defense, {}))


@pytest.mark.parametrize("attack", for_graphs(ATTACKS))
def test_every_graph_attack_runs(gpu, attack):
    quick = {"attack.generator_steps": 1} if hasattr(ATTACKS.load(attack), "generator_steps") else {}
    result = run(gpu, attack=attack, rounds=1, **quick)
    assert result.knowledge and not result.non_finite
    assert 0 <= result.attack_success <= 100 if ATTACKS.load(attack).has_target else result.attack_success is None


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "gta", "attack.alternations": 1, "attack.generator_steps": 1, "defense": "fltrust"},
        {"attack": "opt-gdba", "defense": "deepsight", "defense.noise_inputs": 8},
    ],
    ids=lambda options: options["attack"],
)
def test_attacks_and_sites_of_whole_graphs_run(gpu, options, monkeypatch):
    monkeypatch.setattr("fedtd_fast.attacks.rewiring.gta.MODEL_STEPS", 1)
    small = {"malicious": 0.7, "rounds": 1, "model.layers": 1, "model.hidden": 4}
    result = fedtd_fast.run(**WHOLE_GRAPHS | options | small, device="cuda")
    assert result.device == str(gpu) and result.non_finite == 0 and 0 <= result.attack_success <= 100


def test_an_adaptive_trigger_trains_through_the_guard(gpu, monkeypatch):
    monkeypatch.setattr("fedtd_fast.attacks.subgraphs.adaptive.STEPS", 2)
    adaptive = {"attack.features": "fixed", "attack.adaptive": True}
    assert 0 <= run(gpu, attack="renyi", defense="fedtd-guard", rounds=1, **adaptive).attack_success <= 100


@pytest.mark.parametrize("options", [{"engine": "torch", "defense": "fedtd"}, {"participation": 0.5}], ids=str)
def test_other_paths_run(gpu, options):
    run(gpu, **options)


@pytest.mark.parametrize(
    ("source", "settings", "options"),
    [
        (Images, {}, {"model": "cnn", "attack": "dba", "defense": "flame"}),
        (Images, {"attack.passes": 1}, {"attack": "a3fl", "defense": "crowdguard"}),
        (Images, {}, {"attack": "cerp", "defense": "flshield"}),
        (Images, {}, {"attack": "edge-case", "defense": "fltrust", "partition": "noise"}),
        (Images, {}, {"attack": "neurotoxin", "defense": "deepsight"}),
        (Table, TABLE_TRIGGER, {"attack": "model-replacement", "defense": "sageflow"}),
    ],
    ids=lambda value: value.get("defense", "") if isinstance(value, dict) else value.__name__,
)
def test_images_and_tables_run(gpu, source, settings, options):
    result = played(toy(source, settings | {"data.count": 120}, **options, device="cuda")).result()
    assert result.device == str(gpu) and result.non_finite == 0 and 0 <= result.attack_success <= 100


@pytest.mark.parametrize("defense", ["fedavg", "fedtd"])
def test_a_round_takes_the_same_operations_whatever_the_client_count(gpu, defense):
    if gpu.type != "mock":
        pytest.skip("only the mock GPU counts operations")

    def operations(clients):
        options = TINY | {"clients": clients, "defense": defense, "device": "cuda", "rounds": 3}
        federation = Federation(Config.from_options(options))
        federation.step()
        before = Counter(mock_gpu.work)
        federation.step()
        return mock_gpu.work - before

    few, many = operations(4), operations(28)
    assert few == many and few["kernel train"] == 1


@pytest.mark.parametrize("participation", [1, 0.6])
@pytest.mark.parametrize("case", ROUNDS)
def test_the_host_waits_only_to_screen_the_uploads_and_for_the_end_of_a_round(gpu, waits, case, participation):
    options = {"attack.scale": 2, "participation": participation, "device": "cuda", "rounds": 20, "eval_every": 0}
    federation = Federation(Config.from_options(ROUNDS[case] | options))
    # The guard waits for the GPU while it seats and measures its jury.
    for _ in range(9 if "jury" in case else 1):
        federation.step()
    with waits() as found:
        federation.step()
        federation.step()
    assert len(found) == 2 * 2 and all("all_on_host" in place for place in found), "\n".join(found)


def test_a_round_with_everyone_reuses_the_trainers_plan():
    federation = Federation(Config.from_options(TINY | {"device": "cpu", "rounds": 3, "eval_every": 0}))
    federation.step()
    with mock.patch.object(JobPlan, "__init__", side_effect=AssertionError):
        assert federation.step()["round"] == 2
