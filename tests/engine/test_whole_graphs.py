"""Federations that classify whole graphs, against PyG and from the options to the saved model."""

import pytest
import torch
from torch_geometric.data import Batch

import fedtd_fast
from bench.peers.pyg_graph_loop import Gin, PygGraphLoop
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.fedtd import feature_homophily
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import federate
from tests.toy_graphs import toy_graphs

SMALL = {"clients": 4, "rounds": 2, "local_epochs": 1, "defense": "fedavg", "device": "cpu"}
ON_NODES_ONLY = {
    "rigbd": "(nodes|only for graph)",
    "fedgta": "spreads labels",
    "fggp": "prototypes",
    "fedtd-guard": "neighbours vote",
}


def config(**options):
    return Config.from_options(SMALL | {"dataset": toy_graphs()} | options)


def played(federation):
    while not federation.finished:
        federation.step()
    return federation


def predictions(model, clients):
    return model(clients.features.to_dense(), clients.graph.edge_index(), clients.batch()).argmax(1)


@pytest.mark.parametrize("engine", ["native", "batched", "torch"])
def test_two_rounds_are_those_of_a_pyg_loop(engine):
    training = {"optimizer": "adam-kept", "learning_rate": 0.005, "weight_decay": 0, "batch_size": 1000}
    federation = Federation(config(attack="none", engine=engine, train=training))
    loop = PygGraphLoop(federate(federation.config).clients, federation.task.export(federation.model), 0.005, 1000)
    for _ in range(2):
        federation.step()
        theirs = loop()
        loop.start |= theirs
    torch.testing.assert_close(federation.task.export(federation.model), theirs, atol=1e-4, rtol=0)


def test_a_backdoor_is_learned_and_scored_on_the_other_classes(tmp_path):
    attack = {"attack.trigger_size": 5, "attack.density": 1, "attack.poison_rate": 0.2}
    federation = played(Federation(config(rounds=40, local_epochs=5, malicious=0.75, set=attack)))
    result, clients = federation.result(), federate(federation.config).clients
    result.save(tmp_path)
    model, test = fedtd_fast.load_model(tmp_path), clients.has_role(Role.CLEAN_TEST)
    assert result.accuracy == pytest.approx(100 * (predictions(model, clients) == clients.labels)[test].float().mean())
    assert (result.kind, result.engine, result.edges_kept) == ("whole-graph", "native", None)
    assert result.accuracy > 75 and result.attack_success > 75

    own = clients.select(torch.tensor(result.attackers))
    triggered = federation.attack.trigger(own, own.has_role(Role.ATTACK_TEST).nonzero().flatten(), federation.model)
    counted = own.has_role(Role.ATTACK_TEST) & (own.labels != 0) & (own.sizes() >= 5)
    assert result.attack_success == pytest.approx(100 * (predictions(model, triggered) == 0)[counted].float().mean())
    assert result.target_without_trigger == pytest.approx(100 * (predictions(model, own) == 0)[counted].float().mean())


@pytest.mark.parametrize("name", DEFENSES.names())
def test_a_defense_trains_or_says_why_not(name):
    options = config(defense=name, clients=12, malicious=0.1)
    if name in ON_NODES_ONLY:
        with pytest.raises(InputError, match=f"does not work on whole-graph data: .*{ON_NODES_ONLY[name]}"):
            Federation(options)
        return
    federation = Federation(options)
    start, result = federation.model.clone(), played(federation).result()
    assert not result.non_finite and not torch.equal(federation.model, start)
    assert any("our adaptation" in note for note in result.notes) == (name in ("fedtd", "fedtge"))


def test_homophily_is_the_share_of_edges_within_a_category():
    clients = federate(config()).clients
    source, target = clients.features.to_dense().argmax(1)[clients.graph.edge_index()]
    owner = clients.graph.graph_of_node()[clients.graph.edge_index()[0]]
    expected = [float((source == target)[owner == client].float().mean()) for client in range(4)]
    assert feature_homophily(clients).tolist() == pytest.approx(expected)


def test_a_resumed_run_with_a_learning_attack_ends_the_same():
    options = config(attack="opt-gdba", rounds=4, eval_every=1)
    whole, first, second = (Federation(options) for _ in range(3))
    first.step(), first.step()
    second.restore(first.state(), first.history)
    assert torch.equal(played(second).model, played(whole).model)


@pytest.mark.parametrize("attack", ["renyi", "opt-gdba"])
def test_clients_with_one_graph_or_none_to_train_on(attack):
    result = played(Federation(config(attack=attack, clients=120, participation=0.2, defense="fedtd"))).result()
    assert not result.non_finite and result.attack_success is not None


@pytest.mark.parametrize(("model", "readout"), [("gcn", "sum"), ("sage", "max"), ("gat", "mean"), (Gin, None)])
def test_a_saved_model_gives_the_runs_accuracy(tmp_path, model, readout):
    options = SMALL | {"dataset": toy_graphs(), "model": model} | ({"model.readout": readout} if readout else {})
    result = fedtd_fast.run(out=tmp_path, **options)
    saved, clients = fedtd_fast.load_model(tmp_path, None if readout else model), federate(config()).clients
    right = (predictions(saved, clients) == clients.labels)[clients.has_role(Role.CLEAN_TEST)]
    assert result.accuracy == pytest.approx(100 * right.float().mean())
    together, last = Batch.from_data_list(toy_graphs()[:5]), toy_graphs()[4]
    torch.testing.assert_close(
        saved(together.x, together.edge_index, together.batch)[4:], saved(last.x, last.edge_index)
    )
    with pytest.raises(InputError, match="in order"):
        saved(together.x, together.edge_index, together.batch.flip(0))
