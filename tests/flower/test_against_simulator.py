"""Clients and strategy together give the simulator's model."""

import copy
import functools
import operator
from dataclasses import dataclass, replace

import pytest
import torch
from flwr.app import Message, MetricRecord, RecordDict
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

from fedtd_fast import InputError, load_model
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Defense
from fedtd_fast.defenses.edge_filters import Prune
from fedtd_fast.defenses.fedtd import FedTD
from fedtd_fast.engine.federation import Federation
from fedtd_fast.flower import DefenseStrategy, GraphClient
from fedtd_fast.flower.choices import UNAVAILABLE
from fedtd_fast.models.guards import SimilarEnds

FEATURES, CLASSES, CLIENTS, SEED = 24, 3, 4, 5
DATA = {"data.nodes": 122, "data.features": FEATURES, "data.classes": CLASSES}
NODE_IDS = [7, 1000, 2**63 + 5, 2**64 - 1]
DEPLOYABLE = ~functools.reduce(operator.or_, UNAVAILABLE)
SETTINGS = {
    "fedtd": {"tau": 0.9, "perturbations": 2},
    "fedtge": {"steps": 1},
    "g2uard": {"pretrain_epochs": 2, "cluster_epochs": 2},
    "dp": {"noise": 0},
    "rigbd": {"steps": 5, "draws": 2},
    "bulyan": {"attackers": 0},
    "krum": {"attackers": 0},
    "multi-krum": {"attackers": 0},
}


class Net(nn.Module):
    def __init__(self, norm=nn.LayerNorm, dropout=0.3, last=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.conv1, self.norm, self.conv2 = GCNConv(FEATURES, 8), norm(8), GCNConv(8, CLASSES)
        self.dropout, self.last = nn.Dropout(dropout), last()

    def forward(self, x, edge_index):
        return self.last(self.conv2(self.dropout(self.norm(self.conv1(x, edge_index).relu())), edge_index))


def simulator(defense, module, settings=None, **options):
    chosen = {f"defense.{name}": value for name, value in (settings or {}).items()}
    common = {"clients": CLIENTS, "attack": "none", "malicious": 0.25, "seed": SEED, "device": "cpu", "local_epochs": 1}
    # A client trains in the loop, whose dropout the batched trainer does not share.
    common["engine"] = "torch" if isinstance(module, nn.Module) else "auto"
    return Federation(Config.from_options(common | DATA | chosen | options | {"defense": defense, "model": module}))


def graphs_of(federation):
    clients = [federation.task._with_test.select(torch.tensor([number])) for number in range(CLIENTS)]
    return [
        Data(
            client.features.to_dense(),
            client.graph.edge_index(),
            y=client.labels,
            train_mask=client.has_role(Role.TRAIN),
            val_mask=client.has_role(Role.VALIDATION),
            test_mask=client.has_role(Role.CLEAN_TEST),
        )
        for client in clients
    ]


def deployed(grid, defense, module, graphs, act, rounds=2, **options):
    own = {} if isinstance(defense, str) else {"defense": defense}

    def app(graph):
        state = RecordDict()

        def answer(message):
            local = copy.deepcopy(module)
            return act(GraphClient(message, local, graph, state=state, **own), local, message)

        return answer

    options = {"clients": CLIENTS, "classes": CLASSES, "features": FEATURES, "attackers": 1, "seed": SEED} | options
    strategy = DefenseStrategy(defense, module, **options)
    return strategy, strategy.start(grid(dict(zip(NODE_IDS, map(app, graphs), strict=True))), num_rounds=rounds)


def one_step(client, module, message):
    client.train(1)
    return client.reply()


def assert_same_model(result, federation, **tolerance):
    ours, theirs = result.arrays.to_torch_state_dict(), federation.task.export(federation.model)
    torch.testing.assert_close(dict(ours), theirs, **{"rtol": 0, "atol": 1e-6} | tolerance)


@pytest.mark.parametrize("name", [name for name in DEFENSES.names() if DEFENSES.load(name).needs in DEPLOYABLE])
def test_every_deployable_defense_gives_the_simulators_model(grid, name):
    settings = SETTINGS.get(name)
    federation = simulator(name, Net(), settings, rounds=2)
    strategy, result = deployed(grid, name, Net(), graphs_of(federation), one_step, settings=settings)
    federation.step(), federation.step()
    assert [outcome.judged for outcome in strategy.outcomes] == [NODE_IDS] * 2
    assert_same_model(result, federation)
    assert strategy.defense.guard() == federation.defense.guard()


@pytest.mark.parametrize(("where", "deviation"), [("server", 40 / CLIENTS), ("client", 40 / CLIENTS**0.5)])
def test_the_noise_for_privacy_does_not_come_from_the_seed(grid, where, deviation):
    graphs, settings = graphs_of(simulator("fedavg", Net())), {"where": where, "noise": 40}
    results = (deployed(grid, "dp", Net(), graphs, one_step, rounds=1, settings=settings)[1] for _ in range(2))
    one, other = (torch.cat([at.flatten() for at in run.arrays.to_torch_state_dict().values()]) for run in results)
    assert float((one - other).std()) == pytest.approx(2**0.5 * deviation, rel=0.3)


@pytest.mark.parametrize(
    "module", [Net(nn.BatchNorm1d), Net(last=lambda: nn.LogSoftmax(1))], ids=["batch-norm", "log-softmax"]
)
def test_other_modules_and_partial_participation(grid, module):
    def train(client, module, message):
        client.train(2, learning_rate=0.05, upload="best")
        return client.reply()

    train_settings = {"local_epochs": 2, "train.learning_rate": 0.05, "train.upload": "best"}
    federation = simulator("fedtd", module, participation=0.75, **train_settings)
    strategy, result = deployed(grid, "fedtd", module, graphs_of(federation), train, participation=0.75)
    for outcome in strategy.outcomes:
        assert outcome.judged == [NODE_IDS[number] for number in federation.step()["clients"]]
    assert_same_model(result, federation)


@dataclass
class Contrasting(Defense):
    keeps_previous_model = True

    def broadcast(self):
        return {"weight": torch.tensor(0.5)}

    def local_loss(self, step):
        likeness = (step.logits * (step.previous.logits - step.received.logits)).sum(1)
        return step.sent["weight"] * (100 * step.mean_by_client(likeness) + step.squared_distance)


@pytest.mark.parametrize(
    ("defense", "settings"),
    [
        (Contrasting, {"optimizer": "sgd"}),
        ("fedavg", {"optimizer": "adamw-kept", "label_prior": True, "class_weights": "balanced"}),
    ],
)
def test_local_losses_and_what_clients_keep_are_the_simulators(grid, defense, settings):
    def train(client, module, message):
        client.train(2, **settings)
        return client.reply()

    federation, plain = (
        simulator(own, Net(dropout=0), local_epochs=2, train=settings | more)
        for own, more in ((defense, {}), ("fedavg", {"optimizer": settings["optimizer"].removesuffix("-kept")}))
    )
    _, result = deployed(grid, defense, Net(dropout=0), graphs_of(federation), train, rounds=3)
    for _ in range(3):
        federation.step(), plain.step()
    assert_same_model(result, federation, atol=1e-5)
    assert (federation.model - plain.model).abs().max() > 1e-3


@pytest.mark.parametrize(("defense", "optimizer"), [(Contrasting, "sgd"), ("fedavg", "adam-kept")])
def test_a_client_with_nowhere_to_keep_things_refuses_to_train(grid, defense, optimizer):
    graphs = graphs_of(simulator("fedavg", Net()))

    def stateless(client, module, message):
        GraphClient(message, module, graphs[0], defense=Contrasting).train(optimizer=optimizer)

    with pytest.raises(InputError, match=r"state=context\.state"):
        deployed(grid, defense, Net(), graphs, stateless)


def test_a_loss_that_no_client_would_apply_is_refused():
    with pytest.raises(InputError, match=r"Contrasting\.local_loss"):
        DefenseStrategy(Contrasting, nn.Linear(2, 3), clients=2, classes=3)


def test_the_servers_optimiser_is_the_simulators(grid):
    module = Net(nn.BatchNorm1d)
    federation = simulator("fedavg", module, **{"train.server_optimizer": "adam"})
    _, result = deployed(grid, "fedavg", module, graphs_of(federation), one_step, server_optimizer="adam")
    federation.step(), federation.step()
    assert_same_model(result, federation)


@pytest.mark.parametrize("name", ["fedtd", "fedtd-guard", "fedtge", "fedgta"])
def test_a_defense_that_does_not_declare_its_reports_is_refused(name):
    class Undeclared(DEFENSES.load(name)):
        def report_shapes(self):
            return None

    with pytest.raises(InputError, match="Undeclared must declare report_shapes"):
        DefenseStrategy(Undeclared, Net(), clients=CLIENTS, classes=CLASSES, features=FEATURES)


def test_the_loss_and_report_of_an_own_loop_are_the_native_kernels(grid):
    """The fused kernels share no code with the client, beyond the report's summary."""
    federation = simulator("fedtd", "gcn", **{"model.dropout": 0, "model.hidden": 8, "local_epochs": 3})
    assert federation.task.trainer.name == "native"
    module, reports = Net(dropout=0), []
    module.load_state_dict(federation.task.export(federation.model))

    def own_loop(client, module, message):
        optimizer = torch.optim.AdamW(module.parameters(), 0.01, weight_decay=5e-4)
        for _ in range(3):
            optimizer.zero_grad()
            client.loss().backward()
            optimizer.step()
        reports.append(client.report())
        return client.reply()

    _, result = deployed(grid, "fedtd", module, graphs_of(federation), own_loop, rounds=1)
    for name, rows in federation.clients.train(1, federation.model, torch.arange(CLIENTS)).reports.items():
        torch.testing.assert_close(torch.stack([report[name] for report in reports]), rows, rtol=0, atol=1e-3)
    federation.clients.state.tensors.clear()  # The moments of the round just played.
    federation.step()
    assert_same_model(result, federation, atol=1e-4)


def predicting(seen):
    def act(client, module, message):
        if message.metadata.message_type == "train":
            return one_step(client, module, message)
        seen.append(client.predict())
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)

    return act


def test_server_and_clients_predict_behind_the_guard(grid):
    graphs, seen = graphs_of(simulator("fedavg", Net())), []
    strategy, _ = deployed(grid, "no-edges", Net(), graphs, predicting(seen), rounds=1, evaluate_every=1)
    assert len(seen) == CLIENTS
    for graph, logits in zip(graphs, seen, strict=True):
        alone = strategy.module.eval()(graph.x, graph.edge_index[:, :0])
        torch.testing.assert_close(logits, alone)
        torch.testing.assert_close(strategy.predict(graph), alone)


@pytest.mark.parametrize("name", ["fedtd-guard", "prune", "median"])
def test_the_saved_file_the_server_and_the_clients_predict_as_the_simulators_model(grid, name, tmp_path):
    federation, seen = simulator(name, Net()), []
    graphs = graphs_of(federation)
    strategy, _ = deployed(grid, name, Net(), graphs, predicting(seen), rounds=1, evaluate_every=1)
    strategy.save(tmp_path / "deployed", class_names=["a", "b", "c"])
    federation.step()
    federation.result().save(tmp_path)
    ours, theirs = load_model(tmp_path / "deployed", Net()), load_model(tmp_path, Net())
    assert ours.class_names == ["a", "b", "c"] and ours.guard == theirs.guard
    assert (ours.guard is None) == (name == "median")
    for graph, clients_own in zip(graphs, seen, strict=True):
        for logits in (clients_own, strategy.predict(graph), ours(graph.x, graph.edge_index)):
            torch.testing.assert_close(logits, theirs(graph.x, graph.edge_index))
    with pytest.raises(InputError, match="feature_names must hold 24 names"):
        strategy.save(tmp_path / "deployed", feature_names=["age"])


class Contrary(SimilarEnds):
    def predict(self, clients, run):
        return -super().predict(clients, run)


@dataclass
class OwnGuard(Prune):
    def guard(self):
        return Contrary()

    def training_graphs(self, clients):
        return replace(clients, roles=torch.where(clients.labels == 0, Role.UNUSED, clients.roles))


def test_a_guard_of_the_users_own_is_not_taken_for_ours_and_sizes_precede_the_defense(grid, tmp_path):
    graphs, sizes = graphs_of(simulator("fedavg", Net())), []

    def act(client, module, message):
        with pytest.raises(InputError, match="only the strategy can predict"):
            client.predict()
        sizes.append(client.reply().content["metrics"]["num-examples"])

    strategy, _ = deployed(grid, OwnGuard, Net(), graphs, act, rounds=1)
    assert sizes == [graph.train_mask.sum() for graph in graphs]
    strategy.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="a rule of its own"):
        assert load_model(tmp_path / "model", Net()).guard is None


def test_without_a_train_mask_all_labelled_nodes_train_but_those_held_out(grid):
    graph, sizes = Data(torch.rand(6, FEATURES), torch.tensor([[0], [1]]), y=torch.tensor([0, 1, 2, 0, -100, 1])), []
    graph.val_mask, graph.test_mask = torch.eye(6).bool()[:2]

    def act(client, module, message):
        sizes.append(client.reply().content["metrics"]["num-examples"])

    deployed(grid, "fedtd", Net(), [graph] * CLIENTS, act, rounds=1)
    assert sizes == [3] * CLIENTS


@dataclass
class Mine(FedTD):
    def node_features(self, clients):
        return clients.graph.degrees()[:, None].float()


def test_a_client_must_be_handed_a_defense_of_the_users_own(grid):
    federation = simulator(Mine, Net())
    graphs = graphs_of(federation)

    def act(client, module, message):
        with pytest.raises(InputError, match="its own defense, 'Mine'"):
            GraphClient(message, module, graphs[0])
        return one_step(client, module, message)

    _, result = deployed(grid, Mine, Net(), graphs, act, rounds=1)
    federation.step()
    assert_same_model(result, federation)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda graph: {"y": graph.y + CLASSES}, "has 3 classes"),
        (lambda graph: {"y": graph.y.float()}, "class numbers"),
        (lambda graph: {"y": None}, "no y"),
        (lambda graph: {"train_mask": graph.train_mask[1:]}, "one value for each"),
        (lambda graph: {"x": graph.x[:, 1:]}, "23 features"),
        (lambda graph: {"x": graph.x / 0}, "NaN or infinity"),
        (lambda graph: {"edge_index": graph.edge_index + 1000}, "out of range"),
    ],
)
def test_a_bad_graph_is_named(grid, change, cause):
    graphs = [graph.update(change(graph)) for graph in graphs_of(simulator("fedavg", Net()))]
    with pytest.raises(InputError, match=cause):
        deployed(grid, "fedtd", Net(), graphs, one_step)


def test_a_phase_of_training_is_not_offered_as_a_loss(grid):
    with pytest.raises(InputError, match=r"call train\(\)"):
        deployed(grid, "fedtge", Net(), graphs_of(simulator("fedavg", Net())), lambda client, *_: client.loss())
