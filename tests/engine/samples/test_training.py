import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedtd_fast.attacks.samples import Recipe
from fedtd_fast.training.samples.stacked_mlp import dropout_factors
from tests.toy_samples import Images, Table, toy, updates_of

SKEWED = {"partition.min_size": 1, "train.batch_size": 8, "train.weight_decay": 0.01}


def plain_sgd(federation, client, forward, epochs=2):
    """One client's update by autograd and torch's optimiser, on the batches that the trainer drew."""
    task = federation.task
    module = copy.deepcopy(task.module).train()
    optimiser = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)
    for epoch in range(epochs):
        for batch in task.local_training().batches(client, 1, epoch, "train"):
            optimiser.zero_grad()
            functional.cross_entropy(forward(module, batch), batch.labels[0]).backward()
            optimiser.step()
    return task.layout.flatten(module) - federation.model


def with_our_dropout(net, batch):
    units = net.layers[0](batch.inputs[0].flatten(1))
    for layer, factors in zip(net.layers[1:], dropout_factors(net, batch.keys[0]), strict=True):
        units = layer((units * factors).relu())
    return units


@pytest.mark.parametrize(("source", "hidden"), [(Table, "46,23"), (Table, ""), (Images, "5,4,3")])
def test_batched_mlp_training_equals_plain_torch(source, hidden):
    federation = toy(source, SKEWED | {"model.hidden": hidden}, partition="quantity", clients=12, local_epochs=2)
    expected = torch.stack([plain_sgd(federation, client, with_our_dropout) for client in range(12)])
    torch.testing.assert_close(updates_of(federation, range(12)), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("model", "more"), [("cnn", {}), ("resnet18", {"model.width": 2})])
def test_module_training_equals_plain_torch(model, more):
    settings = SKEWED | more | {"data.count": 36, "train.judge_statistics": True}
    federation = toy(Images, settings, model=model, partition="quantity", clients=3, local_epochs=2)
    expected = [plain_sgd(federation, client, lambda net, batch: net(batch.inputs[0])) for client in range(3)]
    torch.testing.assert_close(updates_of(federation, range(3)), torch.stack(expected), atol=2e-4, rtol=1e-3)


def test_dropout_keeps_its_share_and_the_mean():
    net = toy(Table, {"model.dropout": 0.3}).task.module
    factors = torch.cat(dropout_factors(net, torch.arange(1000)), 1)
    assert (factors == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert factors.mean() == pytest.approx(1, abs=0.02)


def test_an_epoch_reads_each_sample_once_in_a_new_order():
    trainer = toy(Table, {"train.batch_size": 32}).task.local_training()
    epochs = [list(trainer.batches(2, round, epoch, "train")) for round, epoch in ((1, 0), (1, 1), (2, 0))]
    assert [batch.sizes.item() for batch in epochs[0]] == [32, 32, 16]
    orders = [torch.cat([batch.places[0] for batch in batches]).tolist() for batches in epochs]
    assert all(sorted(order) == list(range(80)) for order in orders)
    assert len(set(map(tuple, orders))) == 3
    assert torch.equal(epochs[0][0].inputs[0], trainer.samples.inputs[160 + epochs[0][0].places[0]])


def test_feature_noise_has_the_clients_deviation_and_is_new_at_each_read():
    trainer = toy(Images, {"partition.sigma": 0.5}, partition="noise").task.local_training()
    noises = []
    for epoch in range(2):
        (batch,) = trainer.batches(5, 1, epoch, "train")
        noises.append(batch.inputs[0, batch.places[0].argsort()] - trainer.samples.inputs[200:])
        assert noises[-1].std() == pytest.approx(trainer.samples.noise[5].item(), rel=0.05)
    assert torch.stack(noises).flatten(1).corrcoef()[0, 1].abs() < 0.05


@pytest.mark.parametrize("batched", [True, False])
def test_an_update_depends_on_neither_company_nor_memory_nor_the_global_generator(batched):
    settings = {"train.batch_size": 16, "train.batched": batched, "data.augment": True}
    options = {"partition": "quantity", "attack": "dba", "malicious": 0.5}
    together = updates_of(toy(Images, settings, **options), range(6))
    torch.manual_seed(123)
    before, federation = torch.get_rng_state(), toy(Images, settings, **options)
    alone = torch.cat([updates_of(federation, [client]) for client in reversed(range(6))]).flip(0)
    torch.testing.assert_close(alone, together, atol=1e-6, rtol=1e-4)
    assert torch.equal(torch.get_rng_state(), before)

    cramped, roomy = (toy(Images, settings, memory_budget=budget, **options) for budget in ("500kB", "1GB"))
    cramped.step(), roomy.step()
    torch.testing.assert_close(cramped.model, roomy.model, atol=1e-6, rtol=1e-4)


def test_batchnorm_takes_a_last_batch_of_one_and_nothing_passes_between_clients():
    module = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5, momentum=None), nn.Linear(5, 6))
    federation = toy(Table, {"train.batch_size": 79, "train.judge_statistics": True}, model=module, local_epochs=2)
    together = updates_of(federation, range(6))
    assert together.isfinite().all() and together[:, -10:].all()
    assert torch.equal(updates_of(federation, [4])[0], together[4])


@pytest.mark.parametrize("batched", [True, False])
def test_a_client_with_no_samples_is_left_out(batched):
    federation = toy(Table, {"data.count": 12, "train.validation_share": 0.7, "train.batched": batched})
    empty = federation.task.label_counts().sum(1) == 0
    assert empty.any() and not empty.all()
    federation.step()
    assert torch.equal(federation.participants, (~empty).nonzero().flatten()) and federation.updates.norms().all()


def test_the_rate_drops_tenfold_at_the_given_shares():
    federation, steps = toy(Table, {"train.batch_size": 80, "train.momentum": 0}), []
    recipe = Recipe(
        steer=lambda gradients, weights, starts: gradients.fill_(1),
        project=lambda weights, starts: steps.append((starts - weights)[0, 0].item()),
        epochs=5,
        learning_rate=1,
        drops=(0.2, 0.8),
    )
    federation.task.local_training().train(federation.model[None], torch.tensor([0]), 1, recipe)
    assert steps == pytest.approx([1, 1.1, 1.2, 1.3, 1.31], abs=1e-5)


@pytest.mark.parametrize(("model", "more"), [("mlp", {"model.dropout": 0}), ("resnet18", {"model.width": 4})])
def test_bfloat16_gives_nearly_the_same_update(model, more):
    exact, rounded = (toy(Images, more | {"train.bfloat16": on}, model=model) for on in (False, True))
    ours, expected = updates_of(rounded, [0]), updates_of(exact, [0])
    assert rounded.task.trainer.name == "torch" and ours.dtype == torch.float32
    assert (ours - expected).norm() > 1e-4 * expected.norm() and torch.cosine_similarity(ours, expected) > 0.9
