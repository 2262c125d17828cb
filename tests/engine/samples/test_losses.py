"""Local losses, optimisers and class balance on samples, against a plain torch loop over the same batches."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional

from fedtd_fast import InputError
from fedtd_fast.attacks.badnets import BadNets
from fedtd_fast.attacks.base import Attack
from fedtd_fast.defenses.base import Defense
from tests.toy_samples import CLASSES, TABLE_TRIGGER, Table, played, toy, updates_of

SMALL = {"partition.min_size": 1, "train.batch_size": 16, "model.dropout": 0, "model.hidden": "7,5", "data.count": 120}
BOTH_TRAINERS = pytest.mark.parametrize("batched", [True, False])


def per_row(step):
    """It reads all that a step offers."""
    contrast = (step.hidden - step.received.hidden).square() + step.hidden * step.previous.hidden
    pull = step.logits * step.received.logits.softmax(1) * step.sent["scale"]
    return 0.1 * (contrast.mean(1) + pull.gather(1, step.labels[:, None])[:, 0] * step.inputs[:, 0]) / (1 + step.number)


@dataclass
class Everything(Defense):
    keeps_previous_model = True

    def broadcast(self):
        return {"scale": torch.tensor(2.0)}

    def local_loss(self, step):
        return step.mean_by_client(per_row(step)) + 3 * step.squared_distance


def outputs(net, inputs):
    for layer in net.layers[:-1]:
        inputs = layer(inputs).relu()
    return SimpleNamespace(logits=net.layers[-1](inputs), hidden=inputs)


def plain_rounds(federation, optimizer, loss_of, kept=False):
    """FedAvg's model after two rounds of two epochs. `loss_of` takes a stand-in for the step, and a distance."""
    task, model, clients = federation.task, federation.model, range(federation.config.clients)
    nets, optimizers = [copy.deepcopy(task.module) for _ in clients], {}
    for round in (1, 2):
        received = copy.deepcopy(task.module).requires_grad_(False)
        task.layout.load(received, model)
        for client, net in enumerate(nets):
            previous = copy.deepcopy(net).requires_grad_(False)
            task.layout.load(net, model)
            if not kept or client not in optimizers:
                optimizers[client] = optimizer(net.parameters())
            batches = [
                batch for epoch in (0, 1) for batch in task.local_training().batches(client, round, epoch, "train")
            ]
            for number, batch in enumerate(batches):
                x, step = batch.inputs[0], outputs(net, batch.inputs[0])
                vars(step).update(received=outputs(received, x), previous=outputs(previous, x), number=number)
                vars(step).update(inputs=x, labels=batch.labels[0], sent={"scale": 2.0}, client=client)
                optimizers[client].zero_grad()
                loss_of(step, (nn.utils.parameters_to_vector(net.parameters()) - model).square().sum()).backward()
                optimizers[client].step()
        model = torch.stack([task.layout.flatten(net) for net in nets]).mean(0)
    return model


def skewed(batched=True, settings=None, **options):
    settings = SMALL | {"train.batched": batched} | (settings or {})
    return toy(Table, settings, partition="dirichlet", clients=4, local_epochs=2, **options)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.01, 0.9)


def cross_entropy(step, distance=None):
    return functional.cross_entropy(step.logits, step.labels)


@BOTH_TRAINERS
def test_a_defenses_loss(batched):
    federation = skewed(batched, defense=Everything)
    expected = plain_rounds(federation, sgd, lambda step, moved: cross_entropy(step) + per_row(step).mean() + 3 * moved)
    torch.testing.assert_close(played(federation).model, expected, atol=1e-6, rtol=1e-5)
    assert federation.task.trainer.name == ("batched" if batched else "torch")


@BOTH_TRAINERS
def test_an_attacks_loss_is_for_attackers_in_active_rounds(batched):
    @dataclass
    class Shrinking(Attack):
        def local_loss(self, step):
            assert step.round == 2 and torch.isin(step.clients, self.setup.attackers).all()
            return step.mean_by_client(step.hidden.square().sum(1))

    attacked = skewed(batched, {"attack.first_round": 2}, attack=Shrinking, malicious=0.5)
    for round in (1, 2):
        same = torch.isclose(
            updates_of(attacked, range(4), round), updates_of(skewed(batched), range(4), round), atol=1e-6
        )
        assert (~same.all(1)).tolist() == (attacked.adversary.flags & (round == 2)).tolist()


@pytest.mark.parametrize("name", ["adam", "adamw-kept"])
def test_optimisers_restart_or_keep_their_state(name):
    federation = skewed(True, {"train.optimizer": name, "train.weight_decay": 0.1})
    kind = torch.optim.Adam if name == "adam" else torch.optim.AdamW
    expected = plain_rounds(federation, lambda own: kind(own, 0.01, weight_decay=0.1), cross_entropy, name != "adam")
    torch.testing.assert_close(played(federation).model, expected, atol=1e-5, rtol=1e-4)


@BOTH_TRAINERS
def test_class_weights_and_the_label_prior(batched):
    federation = skewed(batched, {"train.class_weights": "balanced", "train.label_prior": True})
    counts = federation.task.label_counts()

    def loss(step, distance):
        labels, weights = torch.arange(CLASSES).repeat_interleave(counts[step.client]), torch.zeros(CLASSES)
        balanced = compute_class_weight("balanced", classes=labels.unique().numpy(), y=labels.numpy())
        weights[labels.unique()] = torch.from_numpy(balanced).float()
        logits = step.logits + counts[step.client].log1p()
        return functional.cross_entropy(logits, step.labels, weights, reduction="sum") / len(logits)

    expected = plain_rounds(federation, sgd, loss)
    torch.testing.assert_close(played(federation).model, expected, atol=1e-6, rtol=1e-5)


def test_class_weights_count_an_attackers_poisoned_labels():
    """All its samples then have the target class, whose weight is 1."""
    options = {"settings": TABLE_TRIGGER | {"attack.poison_rate": 1}, "attack": "badnets", "malicious": 1.0}
    plain = updates_of(skewed(**options), range(4))
    options["settings"] |= {"train.class_weights": "balanced"}
    assert torch.equal(updates_of(skewed(**options), range(4)), plain)


def test_an_attackers_trial_leaves_no_trace_in_its_moments():
    class Twice(BadNets):
        def train(self, round, starts, clients, trainer):
            trainer.train(2 * starts, clients, round, self.recipe())
            return super().train(round, starts, clients, trainer)

    settings = TABLE_TRIGGER | {"train.optimizer": "adam-kept"}
    once, twice = (played(skewed(True, settings, attack=attack)).model for attack in (BadNets, Twice))
    assert torch.equal(once, twice)


def test_what_clients_keep_is_checkpointed():
    whole, resumed = (skewed(True, {"train.optimizer": "adam-kept"}, defense=Everything) for _ in range(2))
    whole.step()
    resumed.restore(whole.state(), whole.history)
    assert torch.equal(played(whole).model, played(resumed).model)


@BOTH_TRAINERS
@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda step: step.logits.sum(), "one value per client"),
        (lambda step: step.mean_by_client(step.logits.detach().sum(1)), "no gradient"),
        (lambda step: torch.ones(len(step.clients), requires_grad=True), "no gradient"),
        (lambda step: step.previous, "keeps_previous_model"),
        (lambda step: 1 / 0, "ZeroDivisionError"),
        (lambda step: step.mean_by_client(step.logits.exp().add_(1).sum(1)), "inplace operation"),
    ],
)
def test_a_bad_loss_is_named_in_the_first_round(batched, loss, cause):
    class Mine(Defense):
        def local_loss(self, step):
            return loss(step)

    with pytest.raises(InputError, match=f"Mine.local_loss.*{cause}"):
        skewed(batched, defense=Mine).step()


def test_a_loss_that_spans_clients_is_refused_unless_they_train_one_at_a_time():
    class Mine(Defense):
        def local_loss(self, step):
            return step.mean_by_client((step.hidden - step.hidden.mean(0)).square().sum(1))

    with pytest.raises(InputError, match=r"Mine.local_loss.*other clients' rows"):
        toy(Table, defense=Mine).step()
    assert toy(Table, defense=Mine, engine="torch").step()["non_finite"] == 0


def test_the_engine_is_the_one_asked_for_or_refused():
    batched, looped = (played(toy(Table, engine=engine)) for engine in ("batched", "torch"))
    assert (batched.result().engine, looped.result().engine) == ("batched", "torch")
    torch.testing.assert_close(batched.model, looped.model)
    with pytest.raises(InputError, match="only the MLP is batched"):
        toy(Table, model=nn.Linear(8, CLASSES), engine="batched")
