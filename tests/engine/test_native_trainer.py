"""The fused trainer against autograd: on PyG's layers with randomness off, and on our module with the same draws."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedtd_fast import memory, threads
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import Graphs, objectives, ragged, random
from fedtd_fast.ops.energy_reference import perturbed_copies
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused import kernels
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import EnergyShift, LabelPrior, NormCalibration, Perturbation, Schedule
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.trainer import Training
from tests.raw_shift import raw_shift

FEATURES = 23
NETWORKS = {
    "gcn": Network("gcn", FEATURES, 32, 3, dropout=0),
    "sage": Network("sage", FEATURES, 20, 17, dropout=0),
    "gat": Network("gat", FEATURES, 24, 5, heads=4, dropout=0),
}
SHIFT = raw_shift(Perturbation(copies=2), weight=0.7)


def make_clients(sizes, classes=3, dense_share=0.0, seed=0):
    """Random clients. The first node of each is a hub, and a client of two nodes has no training label."""
    rng, ptr = np.random.default_rng(seed), ragged.ptr_of(torch.tensor(sizes))
    count, edges = int(ptr[-1]), [np.zeros((2, 0), int)]
    for first, size in zip(ptr.tolist(), sizes, strict=False):
        hub = np.stack([np.zeros(size // 2, int), np.arange(size // 2)])
        edges.append(first + np.hstack([rng.integers(max(size, 1), size=(2, size)), hub]))
    x = torch.tensor(rng.normal(size=(count, FEATURES)) * (rng.random((count, FEATURES)) < 0.15)).float()
    dense = torch.tensor(rng.random(count) < dense_share)
    x[dense] = 0
    rows = torch.tensor(rng.normal(size=(int(dense.sum()), FEATURES))).float()
    features = replace(Features.from_matrix(x), dense_nodes=dense.nonzero().flatten().int(), dense=rows)
    roles = torch.tensor(rng.choice([0, 1, 1, 2], count)).byte() * (ptr.diff() != 2)[ragged.owners(ptr)]
    labels = torch.tensor(rng.integers(classes, size=count)).int()
    return ClientGraphs(Graphs.from_edge_index(torch.tensor(np.hstack(edges)), count, ptr), features, labels, roles)


def make_model(network, seed=0):
    """Off its initial values, so that no bias is zero and no gain is one."""
    generator = torch.Generator().manual_seed(seed)
    module = GraphNet(network, generator)
    layout = Layout.of(module, network.classes)
    return module, layout, layout.flatten(module) + 0.1 * torch.randn(layout.size, generator=generator)


def train(trainer, clients, models, training, device="cpu"):
    ids = torch.arange(len(clients), device=device)
    updates, outputs = trainer.train(clients.to(torch.device(device)), ids, models.to(device), training)
    return updates.rows(ids).cpu(), outputs


class PygNet(nn.Module):
    def __init__(self, network):
        from torch_geometric.nn import GATConv, GCNConv, SAGEConv

        super().__init__()
        layer = {"gcn": GCNConv, "sage": SAGEConv, "gat": GATConv}[network.kind]
        heads = {"heads": network.heads} if network.kind == "gat" else {}
        self.conv1 = layer(network.features, network.hidden // network.heads, **heads)
        self.conv2 = layer(network.hidden, network.classes)
        self.activation = nn.ELU() if network.kind == "gat" else nn.ReLU()

    def forward(self, x, edges):
        return self.conv2(self.activation(self.conv1(x, edges)), edges)


def train_with_pyg(net, client, schedule, copies):
    """Five steps as the method's description has them, in float64."""
    kind = torch.optim.AdamW if schedule.optimizer == "adamw" else torch.optim.Adam
    optimizer = kind(net.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay)
    x, known = client.features.to_dense().double().requires_grad_(), client.roles == 1
    for _ in range(schedule.steps):
        optimizer.zero_grad()
        logits = net(x, client.graph.edge_index())
        loss = nn.functional.cross_entropy(logits[known], client.labels[known].long())
        for features, edges in copies:
            e, m = -logits.logsumexp(1), -net(x + (features - x.detach()), edges).logsumexp(1)
            score = (e - m) * e / (e * e + 0.01)
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            loss = loss + SHIFT.weight * (slope.square().sum(1).log1p() + score.square() / 2).mean()
        loss.backward()
        optimizer.step()


# Not GAT under AdamW: the gradient of a target's attention can be pure rounding error, which Adam makes a whole step.
@pytest.mark.parametrize(("kind", "optimizer"), [("gcn", "adamw"), ("sage", "adamw"), *((k, "adam") for k in NETWORKS)])
@pytest.mark.parametrize("objective", [None, SHIFT], ids=["plain", "esc"])
def test_five_steps_match_autograd_on_pyg(kind, objective, optimizer):
    network, schedule = NETWORKS[kind], Schedule(optimizer=optimizer, weight_decay=0.01)
    clients, (module, layout, model) = make_clients([40, 9], network.classes, 0.03), make_model(network)
    updates, _ = train(NativeTrainer(network), clients, model[None], Training(3, 7, schedule, objective))
    for number, update in enumerate(updates):
        client, net = clients.select(torch.tensor([number])), PygNet(network).double()
        layout.load(module, model)
        net.load_state_dict(module.pyg_state())
        key = random.derive(objectives.round_key(3, 7), number)
        copies = perturbed_copies(client.graph, client.features, SHIFT.perturbation, key) if objective else []
        train_with_pyg(net, client, schedule, copies)
        layout.load(module, model + update)
        torch.testing.assert_close(module.pyg_state(), net.float().state_dict(), atol=1e-5, rtol=0)


def test_the_label_prior_is_a_shift_of_the_output_bias_by_the_log_counts():
    network, schedule = NETWORKS["gcn"], Schedule(weight_decay=0, upload="best")
    client, (_, _, model) = make_clients([40]), make_model(network)
    client = replace(client, labels=client.labels.clamp(max=1))
    counts = np.bincount(client.labels[client.roles == 1], minlength=3)
    shifted = torch.cat([model[:-3], model[-3:] + torch.tensor(np.log(counts + 1)).float()])
    ours, _ = train(NativeTrainer(network), client, model[None], Training(0, 1, schedule, LabelPrior()))
    expected, _ = train(NativeTrainer(network), client, shifted[None], Training(0, 1, schedule))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


# With L2 decay a gradient is never pure rounding error, which Adam would blow up to a whole step.
DAMPED = Schedule(2, "adam", weight_decay=0.1)
LESSONS = {
    "plain": (DAMPED, None, False),
    "best": (replace(DAMPED, steps=4, upload="best", learning_rate=0.1), None, False),
    "prior": (DAMPED, LabelPrior(), False),
    "prior-best": (replace(DAMPED, steps=4, upload="best", learning_rate=0.1), LabelPrior(), False),
    "esc": (DAMPED, raw_shift(), False),
    "esc-client": (DAMPED, replace(SHIFT, features="client"), False),
    "esc-client-best": (replace(DAMPED, upload="best"), raw_shift(features="client"), False),
    "esc-norm": (DAMPED, raw_shift(units="rms"), True),
    "esc-defaults": (DAMPED, EnergyShift(), True),
    "esc-ramp": (DAMPED, raw_shift(units="rms", step=0.5, ramp=20), False),
    "calibration": (replace(DAMPED, upload="best"), NormCalibration(3), True),
    "calibration-paper": (DAMPED, NormCalibration(2, "paper", stride=2.5), True),
}


@pytest.mark.parametrize("case", LESSONS)
@pytest.mark.parametrize("kind", NETWORKS)
def test_matches_the_torch_trainer_at_awkward_sizes(device, kind, case):
    schedule, objective, layer_norm = LESSONS[case]
    network = replace(NETWORKS[kind], layer_norm=layer_norm)
    clients, (module, layout, model) = make_clients([1, 0, 2, 33, 7], network.classes, 0.04), make_model(network)
    training = Training(1, 2, schedule, objective, outputs=True, hidden=True)
    updates, outputs = train(NativeTrainer(network), clients, model[None], training, device)
    expected, expected_outputs = train(TorchTrainer(module, layout), clients, model[None], training)
    torch.testing.assert_close(updates, expected, atol=3e-5, rtol=0)
    torch.testing.assert_close(outputs.logits.cpu(), expected_outputs.logits, atol=3e-4, rtol=0)
    torch.testing.assert_close(outputs.hidden.cpu(), expected_outputs.hidden, atol=3e-4, rtol=0)


@pytest.mark.parametrize("kind", NETWORKS)
def test_each_instruction_set_matches_on_a_large_dense_client(instruction_set, kind):
    network = replace(NETWORKS[kind], layer_norm=kind == "gat")
    clients, (module, layout, model) = make_clients([300], network.classes, 0.5), make_model(network)
    training = Training(1, 2, DAMPED, raw_shift())
    updates, _ = train(NativeTrainer(network), clients, model[None], training)
    torch.testing.assert_close(
        updates, train(TorchTrainer(module, layout), clients, model[None], training)[0], atol=3e-5, rtol=0
    )


class KernelDropout(GraphNet):
    """Our module with the kernel's dropout masks, for one step on client 0, whose features are all dense."""

    def forward(self, x, edges):
        self.view, self.sites = self.view + 1, iter(range(4) if self.network.kind == "gat" else [2])
        self.pairs = torch.cat([edges[1] * len(x) + edges[0], torch.arange(len(x)) * (len(x) + 1)])
        return super().forward(x, edges)

    def _drop(self, values):
        site, (rows, columns) = next(self.sites), values.shape
        key = random.derive(objectives.round_key(5, 1), 0, 1, 0, self.view, site)
        row_starts = [np.arange(rows) * columns, self.pairs * 16, np.arange(rows) * 32, self.pairs * 16][site]
        counters = np.asarray(row_starts)[:, None] + np.arange(columns)
        kept = random.survives(random.derive(key, 1) if site == 0 else key, counters, self.network.dropout)
        return values * torch.from_numpy(kept) / (1 - self.network.dropout)


@pytest.mark.parametrize("objective", [None, SHIFT], ids=["plain", "esc"])
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("kind", NETWORKS)
def test_dropout_gives_autograds_gradient_under_the_same_masks(device, kind, layer_norm, objective):
    network = replace(NETWORKS[kind], dropout=0.4, layer_norm=layer_norm)
    clients, (_, layout, model) = make_clients([18], network.classes, 1.0), make_model(network)
    # One Adam step is only the gradient's sign. Against a decay of its own size, that sign tells its magnitude too.
    training = Training(5, 1, Schedule(1, "adam", weight_decay=0.1), objective)
    module = KernelDropout(network, torch.Generator())
    module.view = -1
    updates, _ = train(NativeTrainer(network), clients, model[None], training, device)
    torch.testing.assert_close(
        updates, train(TorchTrainer(module, layout), clients, model[None], training)[0], atol=3e-5, rtol=0
    )


@pytest.mark.native
@pytest.mark.parametrize("sizes", [[3000], [2500, 40, 0, 9], [20] * 30], ids=["split", "mixed", "many"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_thread_count_changes_no_bit(kind, sizes):
    network = replace(NETWORKS[kind], dropout=0.5)
    clients, model = make_clients(sizes, network.classes, 0.02), make_model(network)[2]
    training, results = Training(0, 1, Schedule(2, upload="best"), SHIFT, outputs=True), []
    for count in (1, 2):
        with threads.limited_to(count):
            results.append(train(NativeTrainer(network), clients, model[None], training))
    assert torch.equal(results[0][0], results[1][0])
    assert torch.equal(results[0][1].logits, results[1][1].logits)


@pytest.mark.parametrize("sizes", [[260], [90, 40, 0, 3], [6] * 14], ids=["split", "mixed", "many"])
def test_the_size_of_a_gpu_team_changes_no_bit(device, sizes, monkeypatch):
    """With memory for few teams, each gets more blocks and takes more clients from the queue."""
    network = replace(NETWORKS["gcn"], dropout=0.5)
    clients, model = make_clients(sizes, network.classes, 0.02), make_model(network)[2][None]
    training, results = Training(0, 1, Schedule(1), raw_shift()), []
    for teams in (kernels.MOST_GPU_TEAMS, 1, 4):
        monkeypatch.setattr(kernels, "MOST_GPU_TEAMS", teams)
        results.append(train(NativeTrainer(network), clients, model, training, device)[0])
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("upload", ["last", "best"])
def test_leaving_out_nodes_that_cannot_reach_a_label_changes_nothing(upload):
    network, clients = replace(NETWORKS["gcn"], dropout=0.5), make_clients([60, 25], seed=1)
    clients = replace(clients, roles=clients.roles * (torch.arange(85) > 56))
    trainer, ids, model = NativeTrainer(network), torch.arange(2), make_model(network)[2][None]
    few, every = (
        trainer.train(clients, ids, model, Training(0, 1, Schedule(upload=upload), outputs=o))[0] for o in (False, True)
    )
    assert upload == "best" or len(few.row_ids) < len(every.row_ids)
    torch.testing.assert_close(few.rows(ids), every.rows(ids), atol=1e-7, rtol=0)


def test_a_client_trains_the_same_in_any_company(device):
    network = replace(NETWORKS["gcn"], dropout=0.5)
    clients, model = make_clients([5, 12, 8, 3]), make_model(network)[2][None]
    trainer, training = NativeTrainer(network), Training(0, 4, Schedule(2), raw_shift())
    everyone, some = train(trainer, clients, model, training, device)[0], torch.tensor([2, 1])
    local = torch.arange(2, device=device)
    shard, _ = trainer.train(clients.select(some).to(device), local, model.to(device), training, some.to(device))
    assert torch.equal(shard.rows(local).cpu(), everyone[some])
    assert not torch.equal(train(trainer, clients, model, replace(training, round=5), device)[0], everyone)


def test_each_job_may_have_its_own_model(device):
    network, clients = NETWORKS["sage"], make_clients([6, 11])
    module, layout, _ = make_model(network)
    models, training = torch.stack([make_model(network, seed)[2] for seed in (1, 2)]), Training(0, 1, DAMPED)
    native, reference, ids = NativeTrainer(network), TorchTrainer(module, layout), torch.tensor([1, 1])
    updates, _ = train(native, clients, models, training, device)
    torch.testing.assert_close(updates, train(reference, clients, models, training)[0], atol=3e-5, rtol=0)
    logits = native.run(clients.to(device), ids.to(device), models.to(device)).logits
    torch.testing.assert_close(logits.cpu(), reference.run(clients, ids, models).logits)


def test_later_rounds_never_overwrite_updates_still_in_use():
    network, clients = NETWORKS["gcn"], make_clients([10, 10])
    trainer, ids, model = NativeTrainer(network), torch.arange(2), make_model(network)[2][None]
    held = trainer.train(clients, ids, model, Training(0, 1, Schedule()))[0].values[1:]
    before = held.clone()
    trainer.train(clients, ids, -model, Training(0, 2, Schedule()))
    assert torch.equal(held, before)


def test_refuses_what_it_cannot_run():
    network, clients = NETWORKS["gcn"], make_clients([10])
    trainer, model = NativeTrainer(network), make_model(network)[2][None]
    with pytest.raises(InputError, match="outside 0 to 0"):
        trainer.run(clients, torch.tensor([1]), model)
    with pytest.raises(InputError, match="float32 models"):
        trainer.run(clients, torch.tensor([0]), model[:, 1:])
    with memory.limited_to(1000), pytest.raises(InputError, match="memory_budget"):
        trainer.run(clients, torch.tensor([0]), model)
