"""Users' modules: batched ones train as in the loop, and the others fall back to it with the cause named."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.utils import dropout_edge

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.models import own
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.own_graph_net import OwnGraphNet
from fedtd_fast.ops.objectives import NormCalibration
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer
from fedtd_fast.training.graphs.batching_trial import batched
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.trainer import Training
from tests.engine.test_batched_trainer import (
    FEATURES,
    SGD,
    SHIFT,
    Reads,
    assert_near,
    node_clients,
    train,
    whole_clients,
)

WIDTH, CLASSES = 8, 5


class Around(nn.Module):
    """A first layer, any layer or function, a skip link, and a last layer."""

    def __init__(self, first=None, middle=None, last=None, rate=0.0):
        super().__init__()
        self.first, self.middle, self.rate = first or pyg.GCNConv(FEATURES, WIDTH), middle or nn.Identity(), rate
        self.last = last or pyg.SAGEConv(WIDTH, CLASSES)

    def forward(self, x, edge_index):
        x = self.first(functional.dropout(x, self.rate, self.training), edge_index).tanh_()
        y = self.middle(x, edge_index) if isinstance(self.middle, pyg.MessagePassing) else self.middle(x)
        return self.last(functional.dropout(x + y, self.rate, self.training), edge_index).log_softmax(-1)


class Gated(nn.Module):
    """Its gate starts at zero, and hides whatever is behind it."""

    def __init__(self, function):
        super().__init__()
        self.gate, self.function = nn.Parameter(torch.zeros(())), function

    def forward(self, x):
        return self.gate.tanh() * self.function(x)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = pyg.GINConv(pyg.MLP([FEATURES, WIDTH, WIDTH]), train_eps=True), pyg.GraphNorm(WIDTH)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, 0.1), nn.Linear(WIDTH, CLASSES))

    def forward(self, x, edge_index, batch):
        x = self.norm(self.first(x, edge_index), batch)
        return self.head(torch.cat([pyg.global_mean_pool(x, batch), pyg.global_max_pool(x, batch)], 1))


class DropsEdges(Around):
    def forward(self, x, edge_index):
        return super().forward(x, dropout_edge(edge_index, training=self.training)[0])


def frozen(layer):
    return layer.requires_grad_(False)


# Each with whether its features stay sparse.
BATCHED = {
    "batch-norm": (lambda: Around(pyg.SAGEConv(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH, momentum=None)), True),
    "attention": (lambda: Around(pyg.GATConv(FEATURES, 4, heads=2), pyg.GATv2Conv(WIDTH, WIDTH)), True),
    "layer-norms": (lambda: Around(middle=nn.Sequential(pyg.LayerNorm(WIDTH), nn.PReLU(), nn.LayerNorm(WIDTH))), True),
    "graph-norms": (lambda: Around(middle=nn.Sequential(pyg.GraphNorm(WIDTH), nn.Tanh(), pyg.PairNorm())), True),
    "edge-layers": (lambda: Around(pyg.GraphConv(FEATURES, WIDTH), pyg.EdgeConv(nn.Linear(2 * WIDTH, WIDTH))), True),
    "dense-features": (lambda: Around(pyg.ChebConv(FEATURES, WIDTH, 2), Gated(frozen(nn.Linear(WIDTH, WIDTH)))), False),
    "pooling": (Pooling, True),
}


def prepared(build, objective=None):
    with own.seeded(0):
        module = build()
        net = OwnGraphNet(module, FEATURES, CLASSES, pools=isinstance(module, Pooling))
    layout = Layout.of(net, CLASSES)
    return net, layout, batched(net, layout, whole_clients() if net.pools else node_clients(), objective)


def assert_trains_as_in_the_loop(net, layout, found, training):
    assert not isinstance(found, str), found
    clients, model = (
        whole_clients() if net.pools else node_clients().select(torch.tensor([4, 0, 3, 5])),
        layout.flatten(net)[None],
    )
    training = replace(training, outputs=True, hidden=True)
    expected, expected_outputs = train(TorchTrainer(copy.deepcopy(net), layout), clients, model, training)
    updates, outputs = train(pickle.loads(pickle.dumps(BatchedTrainer(found, layout))), clients, model, training)
    assert_near(updates, expected)
    assert_near(outputs.logits, expected_outputs.logits)
    assert_near(outputs.hidden, expected_outputs.hidden)


@pytest.mark.parametrize("case", BATCHED)
def test_a_batched_module_trains_as_in_the_loop(case):
    build, sparse = BATCHED[case]
    net, layout, found = prepared(build)
    training = Training(0, 1, replace(SGD, learning_rate=0.01), hooks=(Hooks(Reads("received")),))
    assert_trains_as_in_the_loop(net, layout, found, training)
    assert bool(found.sparse) == sparse


@pytest.mark.parametrize("objective", [SHIFT, NormCalibration(2, softening=0.5)], ids=["esc", "calibration"])
@pytest.mark.parametrize("case", ["batch-norm", "dense-features"])
def test_slopes_along_the_features_are_the_loops(case, objective):
    assert_trains_as_in_the_loop(
        *prepared(BATCHED[case][0], objective), Training(0, 1, replace(SGD, learning_rate=0.003), objective)
    )


def test_a_module_trains_on_a_gpu(gpu):
    options = {
        "model": lambda features, classes: Around(
            pyg.GATConv(features, WIDTH), nn.BatchNorm1d(WIDTH), pyg.SAGEConv(WIDTH, classes)
        )
    }
    options |= {
        "clients": 3,
        "rounds": 1,
        "attack": "none",
        "data.nodes": 60,
        "data.features": 20,
        "train.optimizer": "sgd",
    }
    here, there = (fedtd_fast.run(**options, defense="fedavg", device=device) for device in ("cpu", "cuda"))
    assert there.engine == "batched"
    torch.testing.assert_close(there.model, here.model)


def test_dropout_is_a_clients_own():
    net, layout, found = prepared(lambda: Around(middle=pyg.GATConv(WIDTH, WIDTH, dropout=0.3), rate=0.3))
    clients, model, training = node_clients(), layout.flatten(net)[None], Training(0, 1, SGD)
    together, apart = (
        train(BatchedTrainer(found, layout, group_bytes=size), clients, model, training)[0] for size in (None, 1)
    )
    torch.testing.assert_close(apart, together, atol=1e-6, rtol=0)
    found.on_trial = True
    assert not torch.allclose(train(BatchedTrainer(found, layout), clients, model, training)[0], together, atol=1e-3)


def test_dropout_in_place_is_not_lost():
    def by_effect(x):
        functional.dropout(copied := x.clone(), inplace=True)
        return copied

    results = []
    for function in (by_effect, functional.dropout):
        net, layout, found = prepared(lambda function=function: Around(middle=Gated(function)))
        results.append(
            train(BatchedTrainer(found, layout), node_clients(), layout.flatten(net)[None], Training(0, 1, SGD))[0]
        )
    torch.testing.assert_close(*results)


def test_what_shows_only_on_large_graphs_gets_a_message():
    net, layout, found = prepared(
        lambda: Around(middle=Gated(lambda x: x if len(x) < 900 else functional.dropout(x.T).T))
    )
    with pytest.raises(InputError, match=r"unlike in its trial.*engine=torch"):
        BatchedTrainer(found, layout).run(node_clients(), torch.tensor([3] * 60), layout.flatten(net)[None])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda: Around(middle=Gated(lambda x: x - x.mean(0))),
            "the layer middle (Gated) takes the mean over all nodes",
        ),
        (lambda: Around(middle=Gated(lambda x: x.softmax(0))), "the layer middle (Gated) mixes the nodes of different"),
        (lambda: Around(middle=Gated(lambda x: x / len(x))), "the layer middle (Gated) mixes the nodes of different"),
        (lambda: Around(middle=Gated(lambda x: x * x[0, 0].item())), "the layer middle (Gated) reads a tensor's value"),
        (
            lambda: Around(middle=pyg.GatedGraphConv(WIDTH, 1)),
            "the layer middle.rnn (GRUCell) gives a parameter to gru",
        ),
        (DropsEdges, "DropsEdges.forward draws random numbers other than dropout's"),
    ],
)
def test_what_cannot_be_batched_is_named(build, cause):
    assert cause in prepared(build)[2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if len(x) < 70 else x - x.mean(0),
        lambda x: x if x.size(0) < 70 else 2 * x,
        lambda x: x if x.shape[0] < 70 else x.detach(),
        lambda x: functional.dropout(x, 0.1 if len(x) < 70 else 0.5),
    ],
)
def test_code_that_runs_only_on_large_graphs_is_not_batched(function):
    assert "at the clients' real sizes" in prepared(lambda: Around(middle=Gated(function)))[2]


def test_the_result_names_the_layer_and_the_batched_engine_refuses_it():
    def build(features, classes):
        return Around(pyg.GCNConv(features, WIDTH), Gated(lambda x: x.cumsum(0)), pyg.GCNConv(WIDTH, classes))

    options = {"model": build, "defense": "fedavg", "attack": "none", "rounds": 1, "clients": 2, "data.nodes": 60}
    result = fedtd_fast.run(**options, device="cpu")
    assert result.engine == "torch" and "the layer middle (Gated)" in result.engine_reason
    with pytest.raises(InputError, match="batched engine cannot train this job: the layer middle"):
        fedtd_fast.run(**options, engine="batched")
