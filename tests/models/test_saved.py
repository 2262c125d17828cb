"""Saved models: in plain PyG, through `load_model`, and as files that have been tampered with."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

import fedtd_fast
from fedtd_fast import InputError, load_model
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.engine.federation import Federation
from fedtd_fast.importers.federate import federate
from tests.own_modules import Deep, Plain
from tests.toy_samples import Images, Table, played, toy

TINY = {"clients": 1, "rounds": 3, "attack": "none", "defense": "fedavg", "device": "cpu"}
TINY |= {"data.nodes": 300, "data.classes": 3, "data.features": 12, "data.words": 4}
CLIENT = federate(Config.from_options(TINY)).clients
X, EDGES = CLIENT.features.to_dense(), CLIENT.graph.edge_index()


class AsDocumented(nn.Module):
    def __init__(self, name, norm):
        super().__init__()
        layer, width = {"gcn": (GCNConv, 32), "sage": (SAGEConv, 32), "gat": (GATConv, 64)}[name]
        self.conv1, self.conv2 = GATConv(12, 8, heads=8) if name == "gat" else layer(12, 32), layer(width, 3)
        self.activation, self.norm = nn.ELU() if name == "gat" else nn.ReLU(), norm(width)

    def forward(self, x, edge_index):
        return self.conv2(self.norm(self.activation(self.conv1(x, edge_index))), edge_index)


def accuracy(logits):
    return 100 * (logits.argmax(1) == CLIENT.labels)[CLIENT.has_role(Role.CLEAN_TEST)].double().mean().item()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    fedtd_fast.run(**TINY, out=folder)
    return folder / "model.safetensors"


def description(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["fedtd_fast"])


@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm])
@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
def test_plain_pyg_and_load_model_give_the_runs_predictions(name, norm, tmp_path):
    result = fedtd_fast.run(**TINY, model=name, set={"model.layer_norm": norm is nn.LayerNorm}, out=tmp_path)
    module = AsDocumented(name, norm)
    module.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    logits = module(X, EDGES)
    assert accuracy(logits) == pytest.approx(result.accuracy) and result.accuracy > result.majority_accuracy
    torch.testing.assert_close(load_model(tmp_path)(X, EDGES), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("defense", ["prune", "no-edges", "fedtd-guard", "fggp"])
@pytest.mark.parametrize("model", ["sage", Deep])
def test_the_guard_and_the_preparation_are_saved(model, defense, tmp_path):
    result = fedtd_fast.run(**TINY | {"defense": defense, "data.row_normalize": True}, model=model, out=tmp_path)
    loaded = load_model(tmp_path, None if model == "sage" else model)
    assert accuracy(loaded(7 * X, EDGES)) == pytest.approx(result.accuracy)
    assert any("its guard and the normalisation of rows" in note for note in result.notes)


def test_a_guard_changes_the_logits_as_its_definition_says(tmp_path):
    result = fedtd_fast.run(**TINY | {"defense": "prune", "defense.threshold": 0.3}, out=tmp_path)
    module = AsDocumented("gcn", nn.Identity)
    module.load_state_dict(result.model)
    kept = torch.cosine_similarity(*X[EDGES]) >= 0.3
    assert 0 < kept.sum() < len(kept)
    torch.testing.assert_close(load_model(tmp_path)(X, EDGES), module(X, EDGES[:, kept]))


def test_directions_repeats_and_loops_are_ignored(saved):
    model, one_way = load_model(saved), EDGES[:, EDGES[0] < EDGES[1]]
    untidy = torch.cat([one_way, one_way[:, :9], torch.zeros(2, 1, dtype=torch.long)], 1)
    assert torch.equal(model(X, untidy), model(X, EDGES))
    with pytest.raises(InputError, match="takes 12 features, but the graph has 11"):
        model(X[:, 1:], EDGES)


def test_the_user_is_told_when_the_weights_are_not_the_whole_story(tmp_path):
    result = fedtd_fast.run(**TINY | {"defense": "fedgta", "rounds": 1, "local_epochs": 1}, out=tmp_path)
    assert any("their mean" in note for note in result.notes)
    with pytest.warns(UserWarning, match="their mean"):
        load_model(tmp_path)


def test_prototypes_are_saved_exactly_and_sealed(tmp_path):
    federation = played(Federation(Config.from_options(TINY | {"defense": "fggp", "rounds": 1})))
    federation.result().save(tmp_path)
    guard, path = load_model(tmp_path).guard, tmp_path / "model.safetensors"
    assert torch.equal(torch.tensor(guard.prototypes), federation.defense.state["queue"])
    changed = description(path)
    changed["guard"]["prototypes"][0][0] += 0.5
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, {"fedtd_fast": json.dumps(changed)})
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path)


@pytest.mark.parametrize(("source", "model"), [(Table, "mlp"), (Images, "cnn")])
def test_a_model_of_samples_takes_raw_inputs(source, model, tmp_path):
    result = played(toy(source, {"data.count": 60}, model=model, clients=2)).result()
    result.save(tmp_path)
    test = source(count=60).read(None).test
    logits = load_model(tmp_path)(torch.tensor(test.inputs) / (255 if source is Images else 1))
    assert 100 * (logits.argmax(1).numpy() == test.labels).mean() == pytest.approx(result.accuracy)


def test_the_file_describes_itself_and_a_seed_gives_the_same_bytes(saved, tmp_path):
    found = description(saved)
    assert (found["format_version"], found["class_names"], found["guard"]) == (2, ["0", "1", "2"], None)
    settings = {"hidden": 32, "dropout": 0.5, "layer_norm": False, "layers": 2, "residual": False}
    assert found["architecture"] == {"name": "gcn", "settings": settings, "input_shape": [12]}
    fedtd_fast.run(**TINY, out=tmp_path)
    assert (tmp_path / saved.name).read_bytes() == saved.read_bytes()


def test_the_code_that_a_file_names_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from tests.own_modules import Plain\nopen('ran', 'w').close()\n")
    result = fedtd_fast.run(**TINY, model="net.py:Plain", set={"model.hidden": 5}, out="run")
    Path("ran").unlink()
    with pytest.raises(InputError, match="but not its code"):
        load_model("run")
    assert not Path("ran").exists()
    assert accuracy(load_model("run", "net.py:Plain")(X, EDGES)) == pytest.approx(result.accuracy)
    with pytest.raises(InputError, match="do not fit the module"):
        load_model("run", Plain(12, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3, "kind": "sound"}, "later release"),
        ({"class_names": "abc"}, "damaged: class_names"),
        ({"feature_names": ["a"]}, "more or fewer features"),
        ({"guard": {"name": "os:system"}}, "unknown guard"),
        ({"architecture": {"name": "gcn", "settings": {}, "input_shape": [2**24]}}, "but holds"),
        ({"architecture": {"name": "gcn", "settings": {"hidden": -1}, "input_shape": [12]}}, "model.hidden"),
        ({"kind": "image", "architecture": {"name": "cnn", "settings": {}, "input_shape": [1, 10**5, 10**5]}}, "fit"),
    ],
)
def test_a_false_description_is_refused(saved, change, message, tmp_path):
    unchecked = {name: value for name, value in description(saved).items() if name != "checksum"}
    metadata = {"fedtd_fast": json.dumps(unchecked | change)}
    safetensors.torch.save_file(safetensors.torch.load_file(saved), tmp_path / "changed", metadata)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "changed")


def test_other_files_are_refused(saved, tmp_path):
    torch.save({"weights": X}, tmp_path / "pickled")
    safetensors.torch.save_file({"weights": X}, tmp_path / "bare")
    (tmp_path / "cut").write_bytes(saved.read_bytes()[:-1])
    for name, message in {
        "pickled": "cannot read",
        "cut": "cannot read",
        "bare": "no description",
        "": "no model",
    }.items():
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / name)
