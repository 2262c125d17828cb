"""The user's own module, under every defense."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric.nn import GCN

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.engine.federation import Federation
from fedtd_fast.models.own_graph_net import OwnGraphNet
from tests import own_modules
from tests.own_modules import Deep, Detached, Introductory, ManyHeads, Plain, Probabilities, Restless
from tests.toy_samples import TABLE_TRIGGER, Table, played, toy

TINY = {"clients": 7, "malicious": 0.15, "rounds": 1, "local_epochs": 1, "device": "cpu", "attack.features": "fixed"}
TINY |= {"data.nodes": 140, "data.classes": 3, "data.features": 12, "data.words": 4}
QUICK = {
    "crowdguard": {"validators": 1},
    "deepsight": {"noise_inputs": 20, "draws": 1},
    "fedtge": {"steps": 1},
    "flshield": {"validators": 1},
    "g2uard": {"pretrain_epochs": 1, "cluster_epochs": 1},
}


def options(model, defense="fedavg", **more):
    return TINY | {"model": model, "defense": defense, "set": {"defense": QUICK.get(defense, {})}} | more


def run(*arguments, **more):
    return fedtd_fast.run(**options(*arguments, **more))


def sound(result):
    finite = all(values.isfinite().all() for values in result.model.values())
    variances = [values for name, values in result.model.items() if name.endswith("running_var")]
    return finite and result.non_finite == 0 and all((values > 0).all() for values in variances)


def working_on(registry, kind):
    return [name for name in registry.names() if kind in registry.load(name).kinds and name != "none"]


@pytest.mark.parametrize("defense", working_on(DEFENSES, "graph"))
def test_every_defense_trains_a_graph_module(defense):
    result = run(Deep, defense)
    assert sound(result) and result.engine == "batched"
    assert not torch.equal(result.model["norms.0.running_mean"], torch.zeros(8))
    Deep(12, 3).load_state_dict(result.model)


@pytest.mark.parametrize("defense", working_on(DEFENSES, "table"))
def test_every_defense_trains_a_table_module(defense):
    def build(columns, classes):
        return nn.Sequential(nn.LazyLinear(5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, classes), nn.LogSoftmax(1))

    given = TABLE_TRIGGER | {"defense": QUICK.get(defense, {}), "data.count": 70}
    federation = toy(Table, given, model=build, defense=defense, attack="dba", clients=7, malicious=0.15, rounds=1)
    assert sound(played(federation).result())


@pytest.mark.parametrize("attack", working_on(ATTACKS, "graph"))
def test_every_attack_meets_a_graph_module(attack):
    quick = {"attack.generator_steps": 1} if hasattr(ATTACKS.load(attack), "generator_steps") else {}
    chosen = options(Deep, "fedtd", attack=attack, **quick | {"attack.report": "clean"})
    del chosen["attack.features"]
    assert sound(fedtd_fast.run(**chosen))


@pytest.mark.parametrize("model", [own_modules.library_gcn, own_modules.library_gat, ManyHeads])
@pytest.mark.parametrize("defense", ["fedtd", "fedtge", "fggp", "foolsgold"])
def test_other_shapes_of_module_under_the_defenses_that_look_inside(model, defense):
    assert sound(run(model, defense, clients=3))


@pytest.mark.parametrize("variant", [Introductory, Probabilities, lambda f, c: Plain(f, c, cached=True)])
def test_a_softmax_a_data_argument_or_a_cache_changes_nothing(variant):
    plain, varied = (run(model, "fedtd", clients=3, keep_features=True) for model in (Plain, variant))
    torch.testing.assert_close(varied.model, plain.model, atol=0, rtol=0)
    assert varied.history[0]["features"] == plain.history[0]["features"]


def test_hidden_units_are_the_input_of_the_last_layer():
    module = Introductory(12, 3)
    net = OwnGraphNet(module, 12, 3)
    x, edges = net.trial_graph()
    hidden = module.conv1(x, edges).relu()
    torch.testing.assert_close(net.logits_and_hidden(x, edges), (module.conv2(hidden, edges), hidden))


def test_statistics_are_the_mean_of_what_the_accepted_clients_measured():
    def build(features, classes):
        return GCN(features, 8, 2, classes, norm="batch_norm")

    federation = Federation(Config.from_options(options(build, "oracle")))
    start = build(12, 3)
    start.load_state_dict(federation.task.export(federation.model))
    result, measured = played(federation).result(), []
    for number in set(range(7)) - set(result.attackers):
        client, module = federation.task.clients.select(torch.tensor([number])), copy.deepcopy(start)
        module(client.features.to_dense(), client.graph.edge_index())
        measured.append(module.norms[0].module.running_var)
    torch.testing.assert_close(result.model["norms.0.module.running_var"], torch.stack(measured).mean(0))


def test_noise_does_not_reach_the_statistics_and_one_node_is_enough_for_batch_norm():
    assert sound(run(Deep, "weak-dp", **{"defense.noise": 3.0}))
    assert sound(run(Deep, "fedtd", clients=140, participation=0.05))


def test_the_seed_decides_lazy_weights_and_the_users_module_is_left_alone():
    module = Deep(12, 3)
    first, again, other = (run(module, clients=2, seed=seed).model["convs.2.lin.weight"] for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert nn.parameter.is_lazy(module.convs[2].lin.weight)


def test_a_model_is_named_by_its_file_and_its_arguments_are_settings():
    name = f"{own_modules.__file__}:Plain"
    result = run(name, **{"model.hidden": "5"})
    assert result.model["conv1.bias"].shape == (5,) and result.config["model"] == name
    torch.testing.assert_close(fedtd_fast.run(**result.config).model, result.model, atol=0, rtol=0)
    by_module = run("tests.own_modules:Plain", **{"model.hidden": 5})
    torch.testing.assert_close(by_module.model, result.model, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model", "defense", "note"), [(Plain, "fedtge", "tunes the biases"), (Restless, "fedavg", "are random")]
)
def test_departures_are_noted(model, defense, note):
    assert any(note in text for text in run(model, defense, clients=3).notes)


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        (Plain(12, 4), {}, r"logits of shape \(5, 3\), but returned shape \(5, 4\)"),
        (Plain(11, 3), {}, "cannot run as model.* with 12 features"),
        (nn.Linear(12, 3), {}, r"cannot run as model\(x, edge_index\).*TypeError"),
        (GCN, {}, r"requires the arguments \(in_channels, hidden_channels, num_layers\)"),
        (lambda: 3, {}, "must be a torch.nn.Module"),
        ("nowhere.py:Net", {}, "cannot load the model"),
        (Plain, {"model.hiden": 3}, "Did you mean 'model.hidden'"),
        (Plain, {"engine": "native"}, "no fused kernel"),
        (Detached, {"defense": "fedtd"}, "second derivatives"),
        (ManyHeads, {"defense": "deepsight"}, "output layer with 3 rows"),
    ],
)
def test_what_cannot_work_says_why(model, more, message):
    with pytest.raises(InputError, match=message):
        run(model, **more)
