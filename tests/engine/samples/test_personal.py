import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedtd_fast import InputError
from fedtd_fast.tasks.samples import scoring
from tests.toy_samples import TABLE_TRIGGER, Images, Table, played, toy, updates_of

PLAIN = {"model.dropout": 0, "train.batch_size": 80}


def own_model(federation, client):
    return federation.clients.models.for_scoring(federation.model)(torch.tensor([client]))[0]


@pytest.mark.parametrize(
    ("method", "options", "private"),
    [
        ("fedper", {}, lambda name, module: name.startswith("layers.2")),
        (
            "fedbn",
            {"model": "resnet18", "model.width": 1, "data.count": 24},
            lambda name, module: isinstance(module.get_submodule(name.rpartition(".")[0]), nn.BatchNorm2d),
        ),
    ],
)
def test_private_layers_stay_with_their_client(method, options, private):
    options = options | {"train.judge_statistics": True, "defense": "weak-dp", "clients": 3}
    federation, shared = toy(Images, {"train.personalize": method}, **options), toy(Images, **options)
    task, start = federation.task, federation.model
    mask = torch.cat([torch.full((e.stop - e.start,), private(e.name, task.module)) for e in task.layout.entries])
    whole = updates_of(shared, range(3))
    assert torch.equal(updates_of(federation, range(3)), whole * ~mask)
    torch.testing.assert_close(own_model(federation, 1), start + whole[1] * mask)
    assert torch.equal(played(federation).model[mask], start[mask])
    assert not torch.allclose(own_model(federation, 1)[mask], (start + whole[1])[mask])


def test_ditto_descends_its_papers_objective_and_leaves_the_global_model_alone():
    settings = PLAIN | {"train.personalize": "ditto", "train.ditto_lambda": 5, "train.personal_epochs": 3}
    federation = toy(Table, settings)
    task = federation.task
    own, samples = copy.deepcopy(task.module), task.clients
    for _ in range(2):
        optimiser = torch.optim.SGD(own.parameters(), lr=0.01, momentum=0.9)
        for _ in range(3):
            distance = (nn.utils.parameters_to_vector(own.parameters()) - federation.model).square().sum()
            optimiser.zero_grad()
            (functional.cross_entropy(own(samples.inputs[:80]), samples.labels[:80]) + 2.5 * distance).backward()
            optimiser.step()
        federation.step()
    torch.testing.assert_close(own_model(federation, 0), task.layout.flatten(own))
    assert torch.equal(federation.model, played(toy(Table, PLAIN)).model)


def test_fine_tuning_is_one_more_local_training():
    federation = played(toy(Table, PLAIN | {"train.personalize": "fine-tune"}))
    torch.testing.assert_close(own_model(federation, 3), federation.model + updates_of(federation, [3])[0])


@pytest.mark.parametrize("method", ["fine-tune", "fedper", "ditto"])
def test_own_models_are_scored_on_their_own_classes(method):
    options = {"partition": "classes", "partition.classes": 1, "train.learning_rate": 0.1, "local_epochs": 3}
    federation = played(toy(Table, {"train.personalize": method}, **options))
    # On blank inputs any one model is right one time in six, but each owner's knows its class.
    federation.task._test[0].zero_()
    assert federation.evaluate()["accuracy"] == 100


def test_defenses_of_the_output_layer_refuse_or_warn_under_fedper():
    with pytest.raises(InputError, match="deepsight judges the output layer"):
        toy(Table, {"train.personalize": "fedper"}, defense="deepsight")
    for defense in ("foolsgold", "fl-defender"):
        for method in ("fedper", "ditto"):
            warnings = played(toy(Table, {"train.personalize": method}, defense=defense)).result().warnings
            assert any("nothing to judge" in text for text in warnings) == (method == "fedper")


def test_attackers_own_models_are_not_scored():
    federation = played(toy(Table, TABLE_TRIGGER | {"train.personalize": "fedper"}, attack="dba", malicious=0.5))
    before = federation.evaluate()
    federation.clients.state.tensors["own"][federation.result().attackers] = torch.nan
    assert federation.evaluate() == before
    assert (
        toy(Table, TABLE_TRIGGER | {"train.personalize": "fedper"}, attack="dba", malicious=1).evaluate()["accuracy"]
        is None
    )


def test_test_samples_are_dealt_in_proportion_to_training_samples():
    labels = torch.arange(3).repeat(2000)
    owners = scoring.deal(labels, torch.tensor([[30, 0, 0], [10, 20, 0]]), 0)
    assert [owners[labels == label].double().mean() for label in range(3)] == pytest.approx([0.25, 1, 0.5], abs=0.04)
