"""The batched trainer against the loop, and against the fused trainer wherever that can train the job too."""

from dataclasses import dataclass, replace

import pytest
import torch

from fedtd_fast import memory
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.models.batched.graph_net import BatchedGraphNet
from fedtd_fast.ops import Graphs
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import (
    ClassWeights,
    LabelPrior,
    Moments,
    NormCalibration,
    Perturbation,
    Schedule,
)
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.hooks import Method
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.trainer import Training
from tests.engine.test_native_trainer import FEATURES, make_clients, make_model, train
from tests.raw_shift import raw_shift

KINDS = ("gcn", "sage", "gat", "gin")
# SGD shows every gradient at its true size, where Adam would blow rounding errors up to whole steps.
SGD = Schedule(2, "sgd", learning_rate=0.05, weight_decay=0.01, batch_size=3)
SHIFT = raw_shift(Perturbation(copies=2), weight=0.3, softening=0.5)
LESSONS = {
    "plain": (SGD, None),
    "adam": (replace(SGD, optimizer="adam", learning_rate=0.01, weight_decay=0.1), None),
    "best": (replace(SGD, steps=4, upload="best", learning_rate=0.02), LabelPrior()),
    "balanced": (SGD, (ClassWeights(), LabelPrior())),
    "esc": (replace(SGD, learning_rate=0.003), SHIFT),
    "esc-client": (
        replace(SGD, learning_rate=0.003),
        (replace(SHIFT, features="client", units="rms", ramp=8), ClassWeights()),
    ),
    "calibration": (replace(SGD, learning_rate=0.003), (NormCalibration(2, softening=0.5, stride=2), LabelPrior())),
}


def network_of(kind, **options):
    return Network(kind, FEATURES, 12, 5, heads=2 if kind == "gat" else 1, **{"dropout": 0} | options)


def node_clients():
    """Of these, only the fourth has dense rows."""
    sparse, mixed = (make_clients([1, 0, 2, 33, 7, 4], 5, share) for share in (0, 0.1))
    nodes, ends = torch.arange(47), (3, 36)
    both = sparse.features.followed_by(mixed.features)
    return replace(sparse, features=both.take(nodes + 47 * ((nodes >= ends[0]) & (nodes < ends[1]))))


def whole_clients():
    """The clients have 9, 0, 1 and 5 graphs."""
    members = make_clients([4, 1, 6, 3, 5, 7, 3, 4, 5, 6, 3, 1, 4, 5, 8], 5, 0.02)
    graph = Graphs(members.graph.offsets, members.graph.neighbors, members.ptr[[0, 9, 9, 10, 15]])
    labels, roles = torch.arange(15).int() ** 2 % 5, torch.tensor([1, 1, 2, 1, 1] * 3, dtype=torch.uint8)
    return WholeGraphs(graph, members.features, labels, roles, member_ptr=members.ptr)


def trainers(network):
    module, layout, model = make_model(network)
    batched = BatchedTrainer(BatchedGraphNet(network), layout)
    return model[None], TorchTrainer(module, layout), batched, NativeTrainer(network)


def assert_agree(network, clients, training, device="cpu", fused=True):
    model, loop, batched, native = trainers(network)
    expected, expected_outputs = train(loop, clients, model, replace(training, outputs=True, hidden=True))
    assert expected.abs().max() > 1e-4
    for trainer in (batched, native) if fused else (batched,):
        updates, outputs = train(trainer, clients, model, replace(training, outputs=True, hidden=True), device)
        assert_near(updates, expected)
        assert_near(outputs.logits.cpu(), expected_outputs.logits)
        assert_near(outputs.hidden.cpu(), expected_outputs.hidden)


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("case", LESSONS)
@pytest.mark.parametrize("kind", KINDS)
def test_three_trainers_agree_on_nodes(kind, case):
    """Each backbone meets every depth from 1 to 7, each with another loss."""
    layers = 1 + (list(LESSONS).index(case) + KINDS.index(kind) * 2) % 7
    layer_norm = case == "calibration" or layers == 3
    network = network_of(kind, layers=layers, residual=layers > 3, layer_norm=layer_norm)
    assert_agree(network, node_clients(), Training(1, 2, *LESSONS[case]))


@pytest.mark.parametrize("case", LESSONS)
@pytest.mark.parametrize(("kind", "readout"), [("gcn", "mean"), ("sage", "max"), ("gat", "sum"), ("gin", "mean")])
def test_three_trainers_agree_on_whole_graphs(kind, readout, case):
    network = network_of(kind, readout=readout, residual=True, layer_norm=case == "calibration")
    assert_agree(network, whole_clients(), Training(1, 2, *LESSONS[case]))


@pytest.mark.parametrize(("kind", "readout"), [("gcn", "node"), ("gat", "max")])
def test_three_trainers_agree_on_every_device_at_the_greatest_depth(device, kind, readout):
    network = network_of(kind, layers=8, residual=True, layer_norm=True, readout=readout)
    clients = node_clients().select(torch.tensor([4, 1, 5])) if readout == "node" else whole_clients()
    schedule = replace(SGD, steps=1, learning_rate=0.003, batch_size=5)
    assert_agree(network, clients, Training(1, 2, schedule, raw_shift(softening=0.5)), device)


@pytest.mark.parametrize("readout", ["node", "sum"])
def test_kept_moments_carry_over_alike_for_those_who_took_part(readout):
    network, clients = network_of("gcn", readout=readout), node_clients() if readout == "node" else whole_clients()
    (model, *every), results = trainers(network), []
    for trainer in every:
        moments = Moments.zeros(len(clients), trainer.moments_width, clients.device)
        training = Training(0, 1, Schedule(2, "adam-kept", weight_decay=0.1, batch_size=3), moments=moments)
        trainer.train(clients, torch.tensor([3, 2]), model, training)
        results.append((train(trainer, clients, 0.9 * model, replace(training, round=2))[0], moments.steps))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=2e-5, rtol=0)


@dataclass
class Reads(Method):
    what: str

    def local_loss(self, step):
        if self.what == "distance":
            return (1 + step.squared_distance).log() * (1 + step.clients)
        if self.what == "proximal":
            return 0.5 * step.squared_distance + step.squared_distance.detach() * step.mean_by_client(step.logits[:, 0])
        if self.what == "hidden":
            return step.mean_by_client(step.hidden.square(), where=step.train).sum(1) * step.sent["weight"]
        if self.what == "penalty":
            shares = step.run(edge_weight=step.logits[step.edge_index[0], 0].sigmoid()).logits.softmax(1)
            (slopes,) = torch.autograd.grad(shares[:, 0].sum(), step.hidden, create_graph=True)
            return 100 * step.sum_by_client(slopes.square().sum(1))
        if self.what in ("received", "previous"):
            other = getattr(step, self.what)
        elif self.what == "features":
            other = step.run(features=step.features.to_dense().roll(1, 1), dropout=False)
        elif self.what == "thinned":
            other = step.run(features=replace(step.features, values=step.features.values.relu()))
        else:
            edges = step.edge_index[:, step.edge_index[0] < step.edge_index[1]]
            other = step.run(
                edges, edge_weight=step.features.squared_norms()[edges[0]].floor() * step.logits[edges[1], 0].exp()
            )
        return step.mean_by_client((step.hidden * other.hidden).mean(1) + (step.logits - other.logits).square().mean(1))


@pytest.mark.parametrize(
    "what", ["distance", "proximal", "hidden", "received", "previous", "features", "thinned", "edges"]
)
@pytest.mark.parametrize(("kind", "readout"), [("gcn", "node"), ("sage", "node"), ("gin", "mean")])
def test_all_that_a_step_offers_is_the_same_in_the_loop(kind, readout, what):
    if what == "edges" and readout != "node":
        readout = "node"
    network, clients = network_of(kind, readout=readout), node_clients() if readout == "node" else whole_clients()
    previous = torch.stack([make_model(network, seed)[2] for seed in range(1, 1 + len(clients))])
    hooks = tuple(Hooks(Reads(read), {"weight": torch.tensor(0.2)}) for read in (what, "hidden"))
    training = Training(1, 2, replace(SGD, learning_rate=0.01), hooks=hooks)
    assert_agree(network, clients, replace(training, previous=previous), fused=False)


@pytest.mark.parametrize("what", ["penalty", "edges", "distance"])
def test_second_derivatives_and_edge_weights_on_every_device(device, what):
    training = Training(1, 2, replace(SGD, learning_rate=0.01), hooks=(Hooks(Reads(what)),))
    assert_agree(network_of("gcn"), node_clients().select(torch.tensor([4, 1, 5])), training, device, fused=False)


@pytest.mark.parametrize("kind", ["gcn", "gat"])
def test_a_client_trains_the_same_in_any_company(kind):
    network = network_of(kind, dropout=0.5)
    model, _, batched, _ = trainers(network)
    clients, training, some = node_clients(), Training(0, 4, SGD), torch.tensor([5, 3, 4])
    everyone = train(batched, clients, model, training)[0]
    batched = BatchedTrainer(BatchedGraphNet(network), make_model(network)[1], group_bytes=1)
    shard = batched.train(clients.select(some), torch.arange(3), model, training, some)[0]
    torch.testing.assert_close(shard.rows(torch.arange(3)), everyone[some], atol=1e-6, rtol=0)
    assert not torch.allclose(train(batched, clients, model, replace(training, round=5))[0], everyone, atol=1e-4)


def test_each_client_may_start_from_its_own_model():
    network, clients, ids = network_of("sage"), node_clients(), torch.tensor([4, 3, 4])
    _, loop, batched, _ = trainers(network)
    models = torch.stack([make_model(network, seed)[2] for seed in range(3)])
    ours, expected = (trainer.train(clients, ids, models, Training(0, 1, SGD))[0] for trainer in (batched, loop))
    torch.testing.assert_close(ours.rows(torch.arange(3)), expected.matrix, atol=1e-6, rtol=0)
    torch.testing.assert_close(batched.run(clients, ids, models).logits, loop.run(clients, ids, models).logits)


@pytest.mark.parametrize("group_bytes", [1, None])
def test_rows_that_a_client_lacks_are_pulled_back_as_in_the_loop(group_bytes):
    network, clients, ids = network_of("gcn"), make_clients([2] * 6, 5), torch.arange(6)
    model, loop, _, _ = trainers(network)
    batched = BatchedTrainer(BatchedGraphNet(network), make_model(network)[1], group_bytes=group_bytes)
    schedule = Schedule(4, "sgd", learning_rate=0.1, weight_decay=0.5)
    training = Training(0, 1, schedule, hooks=(Hooks(Reads("proximal")),))
    ours, expected = (trainer.train(clients, ids, model, training)[0] for trainer in (batched, loop))
    assert len(ours.row_ids) < 6 * FEATURES / 2
    torch.testing.assert_close(ours.rows(ids), expected.matrix, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("what", "sparse"), [("received", True), ("proximal", True), ("distance", False)])
def test_updates_are_sparse_unless_the_loss_reads_every_weight_and_their_size_is_foreseen(what, sparse):
    model, _, batched, _ = trainers(network_of("gcn"))
    clients, ids = make_clients([2] * 60, 5), torch.arange(60)
    training = Training(0, 1, SGD, hooks=(Hooks(Reads(what)),))
    updates = batched.train(clients, ids, model, training)[0]
    assert (len(updates.row_ids) < 60 * FEATURES / 2) == sparse
    with memory.limited_to(4 * model.numel() * 60):
        foreseen = batched.update_bytes(clients, ids, model, training).sum()
    assert foreseen == 4 * sum(part.numel() for part in (updates.row_ids, updates.values, updates.tail))
