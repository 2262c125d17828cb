import copy
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn

import fedtd_fast
from fedtd_fast.attacks.base import Attack
from fedtd_fast.defenses.base import Needs
from fedtd_fast.defenses.fedavg import FedAvg
from fedtd_fast.engine import warmup
from fedtd_fast.errors import InputError
from fedtd_fast.tasks.samples import scoring
from tests.toy_samples import TABLE_TRIGGER, Images, Table, played, toy, updates_of

NINE = "flame multi-metrics fltrust fl-defender foolsgold freqfed fldetector crowdguard flshield"
SIX = "iid classes dirichlet noise quantity natural"


def normed():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Linear(5, 6))


def test_scores_worked_by_hand():
    labels = torch.tensor([0, 0, 0, 1, 2])
    scores = scoring.scores_of((torch.tensor([0, 0, 1, 1, 0]), labels), (torch.tensor([1, 0, 0, 1, 0]), labels), 1)
    assert (scores.accuracy, scores.majority_accuracy, scores.target_recall) == (60, 60, 100)
    assert (scores.attack_success, scores.attack_success_without_target) == (25, 25)
    assert scores.attack_success_with_target == 40


def test_a_model_that_overflows_scores_for_neither_side():
    federation = toy(Table, TABLE_TRIGGER, attack="badnets")
    scores = federation.task.evaluate(torch.full_like(federation.model, 1e30))
    assert (scores.accuracy, scores.attack_success) == (0, 0)


def test_the_exported_model_scores_as_reported_and_the_users_module_is_untouched():
    module = normed()
    before = copy.deepcopy(module.state_dict())
    federation = played(toy(Table, model=module, rounds=5))
    result, (inputs, labels) = federation.result(), federation.task._test
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    module.load_state_dict(result.model)
    assert result.accuracy == pytest.approx(100 * (module.eval()(inputs).argmax(1) == labels).double().mean())
    assert result.config["model"] == "<Sequential>"


def test_validation_never_reads_the_test_set_or_the_training_set(share=0.25):
    with pytest.raises(InputError, match="validation_share"):
        toy(Table).validate()
    federation = played(toy(Table, TABLE_TRIGGER | {"train.validation_share": share}, attack="dba"))
    before = federation.validate()
    federation.task._test[0].fill_(torch.nan)
    assert federation.validate() == before and before["accuracy"] > 0
    assert federation.task.label_counts().sum() == pytest.approx(480 * (1 - share), abs=25)


@pytest.mark.parametrize("judged", [False, True])
def test_statistics_are_the_mean_of_those_measured(judged):
    seen = updates_of(toy(Table, {"train.judge_statistics": True}, model=normed()), range(6))
    federation = toy(Table, {"train.judge_statistics": judged}, model=normed(), defense="median")
    start = federation.model
    assert updates_of(federation, range(6)).shape[1] == len(start) - (0 if judged else 10)
    federation.step()
    torch.testing.assert_close(federation.model[-10:], (start + seen.mean(0))[-10:])


@pytest.mark.parametrize("defense", ["fedavg", "weak-dp", "flshield"])
def test_scaled_updates_never_make_a_variance_negative(defense):
    settings = TABLE_TRIGGER | {"train.judge_statistics": True, "attack.scale": 500, "train.batch_size": 8}
    federation = played(toy(Table, settings, model=normed(), attack="dba", defense=defense))
    assert (federation.result().model["1.running_var"] > 0).all()


def test_an_attack_that_only_tampers_works_and_has_no_backdoor_score():
    @dataclass
    class Flip(Attack):
        scale: float = -1.0

    attacked = toy(Table, attack=Flip, malicious=1.0)
    assert torch.equal(updates_of(attacked, [0, 1]), -updates_of(toy(Table), [0, 1]))
    assert played(attacked).result().attack_success is None


@pytest.mark.parametrize("model", ["mlp", normed()])
def test_sites_run_the_given_models_on_clean_data(model):
    federation = toy(Table, TABLE_TRIGGER, model=model, attack="dba", malicious=1.0, partition="dirichlet")
    task, module = federation.task, copy.deepcopy(federation.task.module).eval()
    models = federation.model[: task.judged.size] + updates_of(federation, range(3))
    site, clients = task.validator(2, None), task.clients
    own = slice(*clients.ptr[2:4].tolist())
    assert torch.equal(site.labels, clients.labels[own])
    logits, layers = site.logits(models), site.activations(models, slice(None))
    task.judged.load(module, models[1])
    first = next(layer for layer in module.modules() if isinstance(layer, nn.Linear))
    torch.testing.assert_close(logits[1], module(clients.inputs[own]))
    torch.testing.assert_close(layers[0][1], first(clients.inputs[own]))
    torch.testing.assert_close(layers[-1], logits)
    assert len(layers) == (3 if model == "mlp" else 2)
    assert torch.equal(task.validator(2, 3).labels.bincount(minlength=6), task.label_counts()[2].clamp(max=3))


def test_the_root_trains_like_a_client_with_its_data():
    federation = toy(Table, {"train.batch_size": 480}, model=normed(), clients=1, local_epochs=3)
    root = federation.task.root(480)
    torch.testing.assert_close(root.update(federation.model[:-10], 1, {}), updates_of(federation, [0])[0])
    assert len(federation.task.root(7).labels) == 7


def test_noise_inputs_fill_the_range_of_pixels_and_differ_by_draw():
    task = toy(Images).task
    first, second = (task.noise(50, draw).read() * 0.4 + 0.2 for draw in range(2))
    assert 0 <= first.min() < 0.01 and 0.99 < first.max() <= 1 and not torch.equal(first, second)


def test_a_warm_up_is_fedavg_and_is_trained_once_for_all_attacks_and_defenses():
    whole_batches = {"train.batch_size": 80, "model.dropout": 0}
    settings = whole_batches | {"train.warmup_rounds": 3}
    with mock.patch.object(warmup, "_trained", wraps=warmup._trained) as trained:
        first = toy(Table, settings)
        second = toy(Table, settings | TABLE_TRIGGER, attack="dba", defense="flame", malicious=0.5)
        assert trained.call_count == 1 and torch.equal(first.model, second.model)
        for change in ({"seed": 1}, {"partition": "noise"}, {"local_epochs": 2}, {"train.momentum": 0.5}):
            toy(Table, whole_batches | {"train.warmup_rounds": 3}, **change)
        assert trained.call_count == 5
    torch.testing.assert_close(first.model, played(toy(Table, whole_batches, rounds=3)).model)


@pytest.mark.parametrize(
    ("attack", "settings"),
    [
        ("dba", {"train.personalize": "ditto"}),
        ("cerp", {"train.personalize": "fedper", "train.batched": False}),
        ("a3fl", {"attack.passes": 2, "attack.unlearning_epochs": 1}),
        ("neurotoxin", {"attack.estimate": "update"}),
        ("edge-case", {"train.personalize": "fine-tune"}),
    ],
)
def test_a_resumed_run_has_the_same_bits(attack, settings):
    whole, resumed = (
        toy(Images, settings, attack=attack, rounds=4, participation=0.7, partition="noise") for _ in "ab"
    )
    whole.step(), whole.step()
    resumed.restore(whole.state(), whole.history)
    torch.testing.assert_close(played(resumed).state(), played(whole).state(), atol=0, rtol=0)
    assert resumed.result().attack_success == whole.result().attack_success


@pytest.mark.parametrize("partition", SIX.split())
@pytest.mark.parametrize("defense", NINE.split())
def test_the_nine_defenses_run_under_the_six_partitions(defense, partition):
    settings = {"model.hidden": 4, "attack.size": 4}
    federation = toy(Images, settings, attack="dba", defense=defense, partition=partition, clients=6)
    start, result = federation.model, played(federation).result()
    assert result.non_finite == 0 and not torch.equal(federation.model, start)
    assert 0 <= result.attack_success <= 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "native"}, "only the built-in CNN is fused"),
        ({"defense": type("Asking", (FedAvg,), {"needs": Needs.LAYER_NORM})}, "needs a layer norm"),
        ({"model": "gcn"}, "unknown image or table model"),
        ({"model": 3}, "a torch.nn.Module, or what builds one"),
        ({"model": nn.Sequential(nn.Linear(8, 6), nn.Softmax(1))}, "leave out the last softmax"),
        ({"model": nn.Linear(3, 6)}, r"cannot run on a batch of shape \(2, 8\)"),
        ({"model": nn.Linear(8, 2)}, r"logits of shape \(2, 6\)"),
        ({"model": nn.Linear(8, 6), "model.hidden": 3}, "model.hidden does not apply"),
        ({"model.hidden": "60000,60000", "memory_budget": "1GB"}, "memory_budget"),
        ({"train.personalize": "fedbn"}, "BatchNorm"),
        ({"train.validation_share": 1e-9}, "holds out 0"),
        ({"train.warmup_rounds": 3, "train.learning_rate": 1e30}, "warm-up diverged"),
    ],
)
def test_mistakes_are_named_before_the_first_round(options, message):
    with pytest.raises(InputError, match=message):
        toy(Table, **options)


@pytest.mark.parametrize("file", ["loans_full_schema.csv", "lending_club.csv"])
def test_loan_runs_by_state_with_a_substitute_trigger_and_repeats_from_its_config(data_root, file):
    options = {"dataset": "loan", "data_root": data_root, "partition": "natural", "clients": 50, "data.file": file}
    result = fedtd_fast.run(**options, defense="fedavg", rounds=3, local_epochs=3, device="cpu")
    assert len(result.config["set"]["attack.columns"]) == 6 and result.attack_success > 50
    assert fedtd_fast.run(**result.config).accuracy == result.accuracy
