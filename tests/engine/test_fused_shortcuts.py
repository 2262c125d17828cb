"""What the fused trainer does to save work changes no more than rounding does."""

from dataclasses import replace

import pytest
import torch

from fedtd_fast import threads
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.fused.low_rank import TOLERANCE, factors_of
from fedtd_fast.ops.fused.reach import features_that_reach
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import NormCalibration, Schedule
from fedtd_fast.ops.perturbation import Perturbation
from fedtd_fast.ops.schedule import Moments
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.trainer import Training
from tests.engine.test_native_trainer import FEATURES, make_clients, make_model, train
from tests.raw_shift import raw_shift

SGD = Schedule(2, "sgd", learning_rate=0.02)


def binary_clients(sizes, width):
    """Nobody has feature 3, and node 5 is dense."""
    clients, generator = make_clients(sizes), torch.Generator().manual_seed(0)
    x = (torch.rand(sum(sizes), width, generator=generator) < 0.45).float()
    x[:, 3] = x[5] = 0
    dense = {"dense_nodes": torch.tensor([5]).int(), "dense": torch.rand(1, width, generator=generator)}
    clients = replace(clients, features=replace(Features.from_matrix(x), **dense))
    assert Batch(clients.graph, clients.features).fields["is_binary"]
    return clients


@pytest.mark.parametrize("objective", [None, raw_shift(softening=1), NormCalibration(2, softening=1)], ids=type)
@pytest.mark.parametrize(("kind", "hidden", "width"), [("gcn", 40, 63), ("sage", 16, 65)])
def test_tables_for_binary_features_match_autograd(instruction_set, kind, hidden, width, objective):
    network = Network(kind, width, hidden, 3, dropout=0, layer_norm=True)
    clients, (module, layout, model) = binary_clients([64, 97, 31, 2], width), make_model(network)
    training = Training(0, 1, SGD, objective)
    ours, expected = (
        train(t, clients, model[None], training)[0] for t in (NativeTrainer(network), TorchTrainer(module, layout))
    )
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.native
@pytest.mark.parametrize("drop", [0, 0.2, 1])
def test_bits_that_are_kept_serve_later_rounds_and_perturbed_copies(drop):
    network = Network("gcn", 300, 16, 3, dropout=0)
    clients, (module, layout, model) = binary_clients([290, 40], 300), make_model(network)
    trainers, ids = (NativeTrainer(network), TorchTrainer(module, layout)), torch.tensor([1, 0])
    for number in (1, 2):
        training = Training(0, number, SGD, raw_shift(Perturbation(2, feature_drop=drop), softening=1))
        ours, expected = (t.train(clients, ids, model[None] / number, training)[0].rows(ids) for t in trainers)
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.native
@pytest.mark.parametrize("objective", [None, raw_shift(softening=1)], ids=type)
@pytest.mark.parametrize("make", [lambda: binary_clients([2100], 600), lambda: low_rank_clients([2100])])
def test_thread_count_changes_no_bit(make, objective):
    network, results = Network("gcn", 600, 32, 3), []
    clients, model = make(), make_model(network)[2]
    for count in (1, 2):
        with threads.limited_to(count):
            results.append(train(NativeTrainer(network), clients, model[None], Training(0, 1, SGD, objective))[0])
    assert torch.equal(*results)


def of_rank(rank, count, width=600):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(count, rank, generator=generator) @ torch.randn(rank, width, generator=generator) / 30


def low_rank_clients(sizes):
    """Two nodes in three are dense. Those of client k have rank 5 + 200 k."""
    clients, generator = make_clients(sizes), torch.Generator().manual_seed(0)
    is_dense = torch.arange(sum(sizes)) % 3 > 0
    x = (torch.rand(sum(sizes), 600, generator=generator) < 0.02) * ~is_dense[:, None]
    dense = torch.cat([of_rank(5 + 200 * k, int(own.sum())) for k, own in enumerate(is_dense.split(sizes))])
    features = replace(Features.from_matrix(x), dense_nodes=is_dense.nonzero().flatten().int(), dense=dense)
    return replace(clients, features=features)


@pytest.mark.parametrize(
    ("kind", "objective"), [("gat", None), ("sage", raw_shift(softening=1)), ("gcn", NormCalibration(2, softening=1))]
)
def test_factors_of_dense_rows_match_autograd(instruction_set, kind, objective):
    network = Network(kind, 600, 40, 3, dropout=0, layer_norm=True)
    clients, (module, layout, model) = low_rank_clients([850, 200, 9]), make_model(network)
    found = Batch(clients.graph, clients.features).dense_factors
    assert found["factor_ptr"].diff().tolist() == [5 * (566 + 600), 0, 0]
    training = Training(0, 1, SGD, objective)
    ours, expected = (
        train(t, clients, model[None], training)[0] for t in (NativeTrainer(network), TorchTrainer(module, layout))
    )
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


def test_factors_keep_faint_features_and_zeros():
    rows = of_rank(4, 200)
    rows[:, 0], rows[:, 1] = 0, 1e-12 * of_rank(1, 200)[:, 0]
    left, right = factors_of(rows)
    assert left.shape == (200, 5)
    assert ((left @ right.T - rows).norm(dim=0) <= TOLERANCE * rows.norm(dim=0)).all()


@pytest.mark.parametrize("rows", [of_rank(90, 200), of_rank(2, 20), of_rank(3, 200) + 1e-4 * of_rank(200, 200)])
def test_rows_without_cheap_factors_stay_as_they_are(rows):
    assert factors_of(rows) is None


@pytest.mark.native
def test_dense_rows_of_zeros_have_factors_of_zeros():
    left, right = factors_of(torch.zeros(200, 600))
    assert not (left @ right.T).any()


@pytest.mark.native
def test_updates_too_large_for_the_cache_are_the_same(instruction_set):
    network = Network("gcn", FEATURES, 128, 3)
    clients, model = make_clients([6, 9]), make_model(network)[2].expand(2, -1).contiguous()
    trainer, ids, training = NativeTrainer(network), torch.arange(2), Training(0, 1, SGD)
    times = 2**22 // (2 * FEATURES * 128) + 1
    many = trainer.train(clients, ids.repeat(times), model.repeat(times, 1), training)[0]
    assert torch.equal(many.rows(ids + len(many) - 2), trainer.train(clients, ids, model, training)[0].rows(ids))


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("kind", ["gcn", "sage", "gin"])
def test_summing_dense_rows_beforehand_leaves_the_labelled_outputs(kind, layers):
    network, clients = Network(kind, FEATURES, 8, 3, dropout=0, layers=layers), make_clients([300], dense_share=0.7)
    read, edges = torch.arange(300) >= 294, clients.graph.edge_index()
    module, fewer = make_model(network)[0], features_that_reach(read, network, clients.graph, clients.features)
    torch.testing.assert_close(module.run(fewer, edges)[0][read], module.run(clients.features, edges)[0][read])
    reached = read.clone()
    for _ in range(layers):
        reached[edges[1, reached[edges[0]]]] = True
    assert len(fewer.dense) < reached[clients.features.dense_nodes].sum()


@pytest.mark.parametrize("objective", [None, raw_shift(softening=1, features="client")], ids=type)
def test_rows_stay_idle_only_until_they_have_moments(instruction_set, objective):
    """The clients have half of the features in rounds 1, 2 and 4, and all of them in round 3."""
    network, whole = Network("gcn", FEATURES, 16, 3, dropout=0), make_clients([30, 41])
    half = replace(whole, features=Features.from_matrix(whole.features.to_dense() * (torch.arange(FEATURES) % 2)))
    (module, layout, model), ids, found = make_model(network), torch.arange(2), []
    for trainer in (NativeTrainer(network), TorchTrainer(module, layout)):
        moments, schedule = Moments.zeros(2, trainer.moments_width, "cpu"), Schedule(3, "adamw-kept", weight_decay=0.5)
        trainings = (Training(0, number, schedule, objective, moments=moments) for number in range(1, 5))
        rounds = zip([half, half, whole, half], trainings, strict=True)
        found.append([trainer.train(clients, ids, model[None], training)[0].rows(ids) for clients, training in rounds])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
