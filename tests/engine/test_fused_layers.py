"""The fused trainer's depths, readouts, optimisers and combined terms, against PyG's layers and torch.optim."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedtd_fast import threads
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.ops import Graphs, objectives, ragged, random
from fedtd_fast.ops.energy_reference import perturbed_copies
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import ClassWeights, EnergyShift, LabelPrior, Moments, Perturbation, Schedule, term_of
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.trainer import Training
from tests.engine.test_native_trainer import FEATURES, make_clients, make_model, train
from tests.raw_shift import raw_shift

# Under SGD an update is a multiple of the gradient, so a wrong magnitude shows.
SGD = Schedule(2, "sgd", learning_rate=0.02, weight_decay=0.01, batch_size=3)
SHIFT = raw_shift(Perturbation(copies=2), weight=0.3, softening=1.0)
KINDS = ("gcn", "sage", "gat", "gin")


def network_of(kind, **options):
    return Network(kind, FEATURES, 20, 3, heads=4 if kind == "gat" else 1, **{"dropout": 0} | options)


def make_whole_graphs(sizes_by_client):
    members = make_clients([size for sizes in sizes_by_client for size in sizes], dense_share=0.1)
    rng, count = np.random.default_rng(1), len(members)
    ptr = members.ptr[ragged.ptr_of(torch.tensor([len(sizes) for sizes in sizes_by_client]))]
    graph = Graphs.from_edge_index(members.graph.edge_index(), members.graph.num_nodes, ptr)
    labels, roles = torch.tensor(rng.integers(3, size=count)).int(), (torch.arange(count) % 4 == 3).byte() + 1
    return WholeGraphs(graph, members.features, labels, roles, member_ptr=members.ptr)


class PygNet(nn.Module):
    def __init__(self, network):
        from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv

        super().__init__()
        self.network, hidden = network, network.hidden
        for depth in range(1, network.layers + 1):
            is_last = depth == network.layers and network.readout == "node"
            inputs, units = hidden if depth > 1 else network.features, network.classes if is_last else hidden
            if network.kind == "gin":
                conv = GINConv(nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, units)))
                conv._non_persistent_buffers_set.add("eps")
            elif network.kind == "gat":
                heads = 1 if is_last else network.heads
                conv = GATConv(inputs, units // heads, heads)
            else:
                conv = {"gcn": GCNConv, "sage": SAGEConv}[network.kind](inputs, units)
            self.add_module(f"conv{depth}", conv)
            if network.layer_norm and not is_last:
                self.add_module("norm" if depth == 1 else f"norm{depth}", nn.LayerNorm(hidden))
        if network.readout != "node":
            self.head = nn.Linear(hidden, network.classes)

    def forward(self, x, edges, batch):
        network = self.network
        for depth in range(1, network.layers + 1):
            out = getattr(self, f"conv{depth}")(x, edges)
            if depth == network.layers and network.readout == "node":
                return out
            out = nn.functional.elu(out) if network.kind == "gat" else out.relu()
            if network.layer_norm:
                out = getattr(self, "norm" if depth == 1 else f"norm{depth}")(out)
            x = out + x if network.residual and depth > 1 else out
        pool = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[network.readout]
        return self.head(torch.stack([pool(x[batch == graph], 0) for graph in batch.unique()]))


def teach(net, optimizer, client, number, training):
    """One round in float64. A minibatch is picked from the outputs for the whole client."""
    schedule, key = training.schedule, random.derive(objectives.round_key(training.seed, training.round), number)
    x, labels = client.features.to_dense().double().requires_grad_(), client.labels.long()
    rows = (client.roles == 1).nonzero().flatten()
    counts = labels[rows].bincount(minlength=3).double()
    prior = counts.log1p() * bool(term_of(training.objective, LabelPrior))
    weights = counts.sum() / counts / counts.count_nonzero() if term_of(training.objective, ClassWeights) else counts**0
    shift = term_of(training.objective, EnergyShift)
    copies = shift and perturbed_copies(client.graph, client.features, shift.perturbation, key, client.member_ptr)
    for epoch in range(schedule.steps):
        batches = [rows[some] for some in objectives.minibatches(key, epoch, len(rows), schedule.batch_size)]
        for known in [rows] if client.member_ptr is None else batches:
            logits = net(x, client.graph.edge_index(), client.batch())
            losses = nn.functional.cross_entropy((logits + prior)[known], labels[known], reduction="none")
            loss = losses @ weights[labels[known]] / len(known)
            for features, edges in copies or ():
                e, m = -logits.logsumexp(1), -net(x + (features - x.detach()), edges, client.batch()).logsumexp(1)
                score = ((e - m) * e / (e * e + shift.softening))[slice(None) if client.member_ptr is None else known]
                (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
                loss = loss + shift.weight * (slope.square().sum(1).log1p().sum() + score.square().sum() / 2) / len(
                    score
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def optimizer_for(net, schedule):
    rates = {"lr": schedule.learning_rate, "weight_decay": schedule.weight_decay}
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(net.parameters(), momentum=schedule.momentum, **rates)
    return (torch.optim.AdamW if "adamw" in schedule.optimizer else torch.optim.Adam)(net.parameters(), **rates)


def assert_matches_pyg(network, clients, schedule, objective, device="cpu", rounds=1):
    (module, layout, model), trainer = make_model(network), NativeTrainer(network)
    moments = Moments.zeros(len(clients), trainer.moments_width, device)
    nets = [PygNet(network).double() for _ in range(len(clients))]
    optimizers = [optimizer_for(net, schedule) for net in nets]
    for round in range(rounds):
        training = Training(3, round, schedule, objective, outputs=True, moments=moments)
        updates, outputs = train(trainer, clients, model[None], training, device)
        for number, (net, logits) in enumerate(
            zip(nets, outputs.logits.cpu().split(clients.ptr.diff().tolist()), strict=True)
        ):
            client = clients.select(torch.tensor([number]))
            layout.load(module, model)
            net.load_state_dict(module.pyg_state())
            teach(net, optimizers[number], client, number, training)
            layout.load(module, model + updates[number])
            torch.testing.assert_close(module.pyg_state(), net.state_dict(), atol=2e-5, rtol=1e-4, check_dtype=False)
            expected = net(client.features.to_dense().double(), client.graph.edge_index(), client.batch())
            torch.testing.assert_close(logits, expected.float(), atol=5e-4, rtol=1e-3)
        model = model + updates.mean(0)


@pytest.mark.parametrize("objective", [None, SHIFT], ids=["plain", "esc"])
@pytest.mark.parametrize(("layers", "extras"), [(1, False), (3, False), (4, True), (8, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_any_depth_matches_pyg(kind, layers, extras, objective):
    network = network_of(kind, layers=layers, residual=extras, layer_norm=extras)
    schedule = replace(SGD, learning_rate=0.02 / layers)
    assert_matches_pyg(network, make_clients([21, 6], dense_share=0.1), schedule, objective)


@pytest.mark.parametrize("objective", [None, SHIFT], ids=["plain", "esc"])
@pytest.mark.parametrize("readout", ["sum", "mean", "max"])
@pytest.mark.parametrize("kind", KINDS)
def test_whole_graphs_in_minibatches_match_pyg(kind, readout, objective):
    network = network_of(kind, readout=readout, residual=readout == "mean", layer_norm=readout == "sum")
    clients = make_whole_graphs([[5, 1, 9, 3, 2, 7, 4], [6, 3]])
    assert_matches_pyg(network, clients, replace(SGD, learning_rate=0.003), objective)


@pytest.mark.parametrize(("kind", "readout"), [("gin", "max"), ("gat", "node")])
def test_all_terms_together_match_pyg_on_every_back_end(device, kind, readout):
    network = network_of(kind, layers=3, residual=True, layer_norm=True, readout=readout)
    clients = make_clients([15]) if readout == "node" else make_whole_graphs([[5, 1, 4, 3, 2]])
    terms = (LabelPrior(), replace(SHIFT, perturbation=Perturbation()), ClassWeights())
    assert_matches_pyg(network, clients, replace(SGD, steps=1), terms, device)


@pytest.mark.parametrize("readout", ["node", "mean"])
@pytest.mark.parametrize("optimizer", ["adamw-kept", "adam-kept"])
def test_kept_moments_match_an_optimiser_that_lives_on(device, optimizer, readout):
    clients = make_clients([14, 6]) if readout == "node" else make_whole_graphs([[5, 1, 4, 3, 2], [4]])
    schedule = replace(SGD, optimizer=optimizer, learning_rate=0.01)
    assert_matches_pyg(network_of("gcn", readout=readout), clients, schedule, ClassWeights(), device, rounds=2)


@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 1000])
def test_an_epoch_takes_each_graph_once_in_an_order_of_its_own(count):
    first, second = (torch.cat(list(objectives.minibatches(7, epoch, count, 4))) for epoch in (0, 1))
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(count))
    assert count < 15 or not torch.equal(first, second)


@pytest.mark.native
def test_thread_count_changes_no_bit_on_whole_graphs():
    network = network_of("gin", layers=3, readout="max", dropout=0.3)
    clients, model = make_whole_graphs([[90] * 24, [], [4]]), make_model(network)[2]
    training, results = Training(0, 1, Schedule(1, upload="best"), SHIFT), []
    for count in (1, 2):
        with threads.limited_to(count):
            results.append(train(NativeTrainer(network), clients, model[None], training)[0])
    assert torch.equal(*results) and results[0][0].any() and not results[0][1].any()


def test_refuses_what_does_not_fit_together():
    network, clients = network_of("gcn"), make_clients([10])
    trainer, model = NativeTrainer(network), make_model(network)[2][None]
    with pytest.raises(InputError, match="each once, but got LabelPrior, LabelPrior"):
        train(trainer, clients, model, Training(0, 1, SGD, (LabelPrior(), LabelPrior())))
    with pytest.raises(InputError, match="readout"):
        train(trainer, make_whole_graphs([[3]]), model, Training(0, 1, SGD))
    kept = Training(0, 1, Schedule(optimizer="adam-kept"), moments=Moments.zeros(1, trainer.moments_width, "cpu"))
    with pytest.raises(InputError, match="only once"):
        trainer.train(clients, torch.tensor([0, 0]), model, kept)
