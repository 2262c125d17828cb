"""What the fused trainer does to save work changes no more than rounding does."""

from dataclasses import replace

import pytest
import torch

from fedtd_fast import threads
from fedtd_fast.engine.graphs.native_trainer import NativeTrainer
from fedtd_fast.engine.graphs.torch_trainer import TorchTrainer
from fedtd_fast.engine.graphs.trainer import Lesson
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.fused.reach import features_that_reach
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import EnergyShift, NormCalibration, Schedule
from tests.engine.test_native_trainer import FEATURES, make_clients, make_model, train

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


@pytest.mark.parametrize("objective", [None, EnergyShift(softening=1), NormCalibration(2, softening=1)], ids=type)
@pytest.mark.parametrize(("kind", "hidden", "width"), [("gcn", 40, 63), ("sage", 16, 65)])
def test_tables_for_binary_features_match_autograd(instruction_set, kind, hidden, width, objective):
    network = Network(kind, width, hidden, 3, dropout=0, layer_norm=True)
    clients, (module, layout, model) = binary_clients([64, 97, 31, 2], width), make_model(network)
    lesson = Lesson(0, 1, SGD, objective)
    ours, expected = (
        train(t, clients, model[None], lesson)[0] for t in (NativeTrainer(network), TorchTrainer(module, layout))
    )
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.native
def test_thread_count_changes_no_bit_of_the_tables():
    network, results = Network("gcn", 64, 32, 3), []
    clients, model = binary_clients([2100], 64), make_model(network)[2]
    for count in (1, 2):
        with threads.limited_to(count):
            results.append(train(NativeTrainer(network), clients, model[None], Lesson(0, 1, SGD))[0])
    assert torch.equal(*results)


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
