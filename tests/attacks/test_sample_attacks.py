"""The attacks on images and tables. They are driven through the real trainer, and checked against autograd."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedtd_fast.errors import InputError
from tests.toy_samples import TABLE_TRIGGER, Images, Table, played, toy, updates_of

PLAIN = {"model.dropout": 0, "model.hidden": 12}
SUBGROUP = {"attack.subgroup": "1,7,13,19,25,31,99999"}


def attacked(attack, settings=None, source=Images, **options):
    return toy(source, PLAIN | (settings or {}), attack=attack, **{"malicious": 1.0} | options)


def first_batch(federation, client=0, round=1):
    return next(federation.task.local_training().batches(client, round, 0, "train"))


def by_autograd(federation, client, loss_of, *, poisoned=True, epochs=3):
    """A client's model after `torch.optim.SGD` on `loss_of(cross-entropy, flat weights)`."""
    module = copy.deepcopy(federation.task.module)
    optimiser = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
    for epoch in range(epochs):
        for batch in federation.task.local_training().batches(client, 1, epoch, "train"):
            batch = federation.attack.poison(batch) if poisoned else batch
            entropy = functional.cross_entropy(module(batch.inputs[0]), batch.labels[0])
            optimiser.zero_grad()
            loss_of(entropy, nn.utils.parameters_to_vector(module.parameters())).backward()
            optimiser.step()
    return federation.task.layout.flatten(module)


@pytest.mark.parametrize(
    ("rate", "size", "count"), [(0.2, 64, 14), (0.29, 100, 31), (0, 64, 0), (1, 64, 64), (0.2, 1, 1)]
)
def test_badnets_stamps_the_corner_of_the_first_samples(rate, size, count):
    federation = attacked("badnets", {"attack.poison_rate": rate, "train.batch_size": size}, clients=2)
    batch = first_batch(federation)
    inputs, labels = batch.inputs.clone(), batch.labels.clone()
    inputs[0, :count, :, :5, :5], labels[0, :count] = 1, 5
    poisoned = federation.attack.poison(batch)
    assert torch.equal(poisoned.inputs, inputs) and torch.equal(poisoned.labels, labels)


@pytest.mark.parametrize(
    ("variant", "blocks"),
    [
        ("study", [(0, 1, 0, 1), (0, 1, 2, 4), (2, 4, 0, 1), (2, 4, 2, 4)]),
        ("original", [(0, 0, 0, 3), (0, 0, 6, 9), (3, 3, 0, 3), (3, 3, 6, 9)]),
    ],
)
def test_dba_attackers_take_the_pieces_in_turn_and_tests_use_all(variant, blocks):
    federation = attacked("dba", {"attack.variant": variant, "attack.value": 7}, clients=12, malicious=0.5)
    pieces = torch.zeros(4, 16, 16, dtype=torch.bool)
    for piece, (top, bottom, left, right) in zip(pieces, blocks, strict=True):
        piece[top : bottom + 1, left : right + 1] = True
    for rank, client in enumerate(federation.attack.setup.attackers.tolist()):
        assert torch.equal(
            federation.attack.poison(first_batch(federation, client)).inputs[0, 0, 0] == 7, pieces[rank % 4]
        )
    assert torch.equal(federation.attack.trigger(torch.zeros(1, 1, 16, 16))[0, 0] == 7, pieces.any(0))


@pytest.mark.parametrize(("variant", "changed"), [("study", [0, 2, 5, 7]), ("original", [0, 2])])
def test_a_tables_trigger_is_in_its_own_units(variant, changed):
    settings = {"attack.columns": "h,f,a,c", "attack.values": "20,40,60,80", "attack.variant": variant}
    federation = attacked("dba", settings, Table)
    assert federation.attack.trigger(torch.zeros(1, 8)).tolist() == [[30, 0, 40, 0, 0, 20, 0, 10]]
    assert (
        federation.attack.poison(first_batch(federation, 1)).inputs[0, 0] >= 10
    ).nonzero().flatten().tolist() == changed


@pytest.mark.parametrize(
    ("attack", "source", "settings"),
    [
        ("badnets", Table, TABLE_TRIGGER),
        ("dba", Table, TABLE_TRIGGER),
        ("dba", Images, {"attack.value": 3}),
        ("neurotoxin", Images, {"attack.value": 3}),
        ("model-replacement", Images, {"attack.first_round": 6, "attack.value": 3}),
        ("cerp", Images, {}),
        ("a3fl", Images, {"attack.passes": 2, "attack.step": 0.1, "attack.unlearning_epochs": 1}),
        ("edge-case", Images, {"attack.poison_rate": 0.5, "attack.augment": False}),
    ],
)
def test_the_backdoor_comes_from_training_on_it(attack, source, settings):
    options = {"clients": 5, "malicious": 0.8, "rounds": 6, "local_epochs": 2, "train.batch_size": 16}
    active, dormant = (
        played(attacked(attack, settings | more, source, **options, **{"train.learning_rate": 0.03})).result()
        for more in ({}, {"attack.first_round": 7})
    )
    assert active.attack_success > 80 and active.accuracy > 80
    assert dormant.attack_success < 40


def test_outside_its_rounds_an_attacker_is_honest():
    federation, honest = (
        attacked("model-replacement", {"attack.first_round": 2, "attack.last_round": 2}),
        toy(Images, PLAIN),
    )
    same = [torch.equal(updates_of(federation, [0], round), updates_of(honest, [0], round)) for round in (1, 2, 3)]
    assert same == [True, False, True]


def test_edge_cases_replace_a_fixed_share_of_the_data_without_repeats():
    federation = attacked("edge-case", {"attack.poison_rate": 0.25, "attack.augment": False})
    attack, drawn = federation.attack, []
    for round in (1, 2):
        updates_of(federation, [0, 3], round)
        batch = first_batch(federation, 3, round)
        poisoned, rare = attack.poison(batch), batch.places[0] < 10
        assert (poisoned.labels[0, rare] == 2).all() and torch.equal(poisoned.inputs[0, ~rare], batch.inputs[0, ~rare])
        drawn.append({int((attack.pool == image).flatten(1).all(1).nonzero()) for image in poisoned.inputs[0, rare]})
    assert len(drawn[0]) == len(drawn[1]) == 10 and drawn[0] != drawn[1]
    assert [len(attack.test_cases(*federation.task._test, validating=flag)[0]) for flag in (False, True)] == [10, 20]


def test_projection_keeps_an_edge_case_update_in_its_ball():
    federation = attacked("edge-case", {"attack.radius": 0.01}, local_epochs=3)
    assert updates_of(federation, range(6)).norm(dim=1).tolist() == pytest.approx([0.01] * 6, rel=1e-3)


def test_the_semantic_subgroup_is_withheld_from_clients_and_split_for_testing():
    federation = attacked("semantic", SUBGROUP | {"attack.augment": False}, malicious=0.5)
    attack, held = federation.attack, federation.task.clients
    assert attack.subgroup == (1, 7, 13, 19, 25, 31) and attack.true_class == 1
    assert set(held.index.tolist()) == set(range(240)) - set(attack.subgroup) and held.ptr[-1] == 234
    assert (len(attack.pool), len(attack.held_out)) == (4, 2)
    assert len(torch.cat([attack.pool, attack.held_out]).unique(dim=0)) == 6
    client = int(attack.setup.attackers[0])
    updates_of(federation, [client])
    poisoned = attack.poison(first_batch(federation, client))
    assert (poisoned.labels[0, :7] == 2).all()
    assert torch.equal(
        poisoned.inputs[0, :7].unique(dim=0)[:, None].eq(attack.pool).flatten(2).all(2).sum(1).unique(),
        torch.tensor([1]),
    )
    assert len(attacked("semantic", SUBGROUP).attack.held_out) == 200


def test_a_sample_that_every_client_shares_counts_once_in_the_semantic_subgroup():
    attack = attacked("semantic", SUBGROUP | {"attack.augment": False, "partition.overlap": 0.8}).attack
    assert attack.subgroup == (1, 7, 13, 19, 25, 31)
    assert (len(attack.pool), len(attack.held_out)) == (4, 2)


def test_constrain_and_scale_descends_its_loss():
    settings = {"attack.alpha": 0.7, "attack.epochs": 3, "attack.learning_rate": 0.01, "attack.drops": ""}
    federation = attacked("model-replacement", settings | {"attack.gamma": 10})
    start = federation.model
    trained = by_autograd(federation, 0, lambda entropy, weights: 0.7 * entropy + 0.3 * (weights - start).norm())
    torch.testing.assert_close(updates_of(federation, [0, 1])[0], 5 * (trained - start), atol=1e-5, rtol=1e-3)


def test_replacement_installs_the_attackers_model_or_meets_the_bound():
    options = {"malicious": 0.1, "attack.epochs": 2}
    scaled, plain = (
        attacked("model-replacement", **options),
        attacked("model-replacement", {"attack.gamma": 1}, **options),
    )
    (attacker,) = scaled.attack.setup.attackers.tolist()
    sent, trained = updates_of(scaled, range(6)), updates_of(plain, range(6))
    torch.testing.assert_close(sent, trained * torch.where(torch.arange(6) == attacker, 6, 1)[:, None])
    bounded = attacked("model-replacement", {"attack.norm_bound": 3}, **options)
    assert updates_of(bounded, range(6))[attacker].norm() == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize("estimate", ["gradient", "update"])
def test_neurotoxin_leaves_the_busiest_coordinates_alone(estimate):
    federation = attacked("neurotoxin", {"attack.estimate": estimate, "attack.kept": 0.9, "attack.first_round": 2})
    start = federation.model
    federation.step()
    module, samples = copy.deepcopy(federation.attack.module_at(federation.model)), federation.task.clients
    functional.cross_entropy(module(samples.inputs[:40]), samples.labels[:40]).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
    order = (gradient if estimate == "gradient" else federation.model - start).abs().argsort(descending=True)
    update, busiest = updates_of(federation, [0], 2)[0][order], len(order) // 10
    assert not update[:busiest].any() and update[busiest + 2 : busiest + 50].all()


def test_neurotoxin_by_layer_frees_a_share_of_each_tensor():
    federation = attacked("neurotoxin", {"attack.by_layer": True, "attack.kept": 0.5})
    moved = (updates_of(federation, [0])[0] != 0).float()
    assert all(0 < part.mean() <= 0.5 for part in federation.task.layout.split(moved).values())


def test_cerp_descends_its_loss():
    federation = attacked("cerp", {"attack.alpha": 0.3, "attack.beta": 200}, local_epochs=3)
    models = federation.model + updates_of(federation, range(3))
    for client in range(3):
        clean = by_autograd(federation, client, lambda entropy, weights: entropy, poisoned=False)

        def loss_of(entropy, weights, clean=clean, earlier=models[:client]):
            return entropy + 0.3 * (weights - clean).norm() + 200 * functional.cosine_similarity(weights, earlier).sum()

        torch.testing.assert_close(models[client], by_autograd(federation, client, loss_of), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("attack", "settings", "corner", "bounds"),
    [
        ("cerp", {"attack.step": 1e4}, 0, (-0.5, 2)),
        (
            "a3fl",
            {"attack.passes": 3, "attack.step": 0.7, "attack.bound": 1, "attack.unlearning_epochs": 1},
            2,
            (-1, 1),
        ),
    ],
)
def test_a_tuned_trigger_lowers_the_target_loss_and_stays_in_bounds(attack, settings, corner, bounds):
    federation = attacked(attack, settings)
    attack, inputs = federation.attack, federation.task._test[0]
    before = attack.target_loss(attack.module_at(federation.model)(attack.trigger(inputs)))
    updates_of(federation, [0])
    triggered = attack.trigger(inputs)
    assert attack.target_loss(attack.module_at(federation.model)(triggered)) < before
    patch = triggered[..., corner : corner + 5, corner : corner + 5]
    assert (patch.min().item(), patch.max().item()) == pytest.approx(bounds)
    assert (triggered != inputs).any(0).sum() == 25


def test_cerps_trigger_stays_within_its_radius():
    federation = attacked("cerp", {"attack.step": 1e4, "attack.radius": 0.2})
    before = federation.attack.trigger(torch.zeros(1, 16, 16))
    after = played(federation).attack.trigger(torch.zeros(1, 16, 16))
    assert 0.4 * (after - before).norm() == pytest.approx(0.2, rel=1e-3)


def test_a3fls_second_pass_also_follows_the_unlearned_model():
    settings = {"attack.passes": 2, "attack.unlearning_epochs": 3, "attack.weight": 30, "attack.step": 0.25}
    federation = attacked("a3fl", settings, model=nn.Sequential(nn.Conv2d(1, 6, 16), nn.Flatten()), set=settings)
    module, samples = federation.task.module, federation.task.clients
    inputs, labels, targets = samples.inputs[:40], samples.labels[:40], torch.full((40,), 2)

    def gradients(net, patch, wanted):
        patch, images = patch.clone().requires_grad_(), inputs.clone()
        images[..., 2:7, 2:7] = patch
        return torch.autograd.grad(functional.cross_entropy(net(images), wanted), [patch, *net.parameters()])

    of_patch, of_kernel, _ = gradients(module, torch.full((5, 5), 0.5), targets)
    patch, unlearned = 0.5 - 0.25 * of_patch.sign(), copy.deepcopy(module)
    optimiser = torch.optim.SGD(unlearned.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    for _ in range(3):
        _, unlearned[0].weight.grad, unlearned[0].bias.grad = gradients(unlearned, patch, labels)
        optimiser.step()
    similarity = functional.cosine_similarity(gradients(unlearned, patch, labels)[1].flatten(), of_kernel.flatten(), 0)
    total = gradients(module, patch, targets)[0] + 30 * similarity * gradients(unlearned, patch, targets)[0]
    updates_of(federation, [0])
    assert torch.equal(federation.attack.state["pattern"][0, 2:7, 2:7], patch - 0.25 * total.sign())


@pytest.mark.parametrize(
    ("attack", "source", "settings", "message"),
    [
        ("renyi", Images, {}, "does not work on image"),
        *((name, Table, {}, "does not work on table") for name in ("cerp", "a3fl", "edge-case")),
        ("dba", Table, {"attack.values": 1}, "set attack.columns"),
        ("dba", Table, {"attack.columns": "a,z", "attack.values": "1,2"}, "unknown column in attack.columns 'z'"),
        ("dba", Table, {"attack.columns": "a,b", "attack.values": 1}, "one value for each of 2"),
        ("dba", Images, TABLE_TRIGGER, "for tables"),
        ("dba", Images, {"attack.size": 1}, "four pieces"),
        ("dba", Images, {"attack.variant": "original", "attack.offset": 8}, "four pieces"),
        ("badnets", Images, {"attack.offset": 12}, "16 x 16"),
        ("badnets", Images, {"attack.target": 6}, "classes are 0 to 5"),
        ("edge-case", Images, {"attack.target": 0}, "true class"),
        ("semantic", Images, {}, "green cars"),
        ("semantic", Images, {"attack.subgroup": "0,1"}, r"classes \[0, 1\]"),
    ],
)
def test_an_attack_that_does_not_fit_says_so_before_training(attack, source, settings, message):
    with pytest.raises(InputError, match=message):
        attacked(attack, settings, source)
