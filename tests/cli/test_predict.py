import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedtd_fast

RNG, KIND = np.random.default_rng(0), np.arange(120) % 3
LABELS = np.array(["=cmd()", "NA", "é, b"])
NODES = pd.DataFrame(np.eye(3)[KIND] + RNG.normal(0, 0.3, (120, 3)).round(2), columns=["a", "b", "c"])
NODES = NODES.assign(name=["@home", *(f"{n:03}" for n in range(1, 120))], topic=LABELS[KIND], site=KIND % 2)
NODES = NODES.assign(colour=["blue", *["red", "green"] * 59, "red"], email="a@example.org")
EDGES = pd.DataFrame({"source": NODES.name[:-3].values, "target": NODES.name[3:].values})
COLUMNS = {"id_column": "name", "label_column": "topic", "client_column": "site", "category_columns": "colour"}
COLUMNS |= {"ignore_columns": "email"}


def write(folder, nodes, edges=EDGES):
    Path(folder).mkdir()
    nodes.to_csv(Path(folder, "nodes.csv"), index=False)
    edges.to_csv(Path(folder, "edges.csv"), index=False)
    return Path(folder)


def table(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str}, keep_default_na=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    data = write(folder / "graph", NODES)
    fedtd_fast.run(
        dataset=data, clients=2, rounds=8, attack="none", defense="fedavg", set={"data": COLUMNS}, out=folder
    )
    return folder


def test_ids_and_labels_stay_text_and_the_confidence_is_the_softmax(fedtd, model):
    ran = fedtd("predict --out labels.csv", model, model / "graph")
    found = table(Path("labels.csv").read_text())
    assert ran.status == 0 and not ran.out and "agrees with 100.0% of the graph's own 120 labels" in ran.err
    assert list(found.id) == ["'@home", *NODES.name[1:]]
    assert list(found.label) == ["'=cmd()", "NA", "é, b"] * 40
    loaded, columns = fedtd_fast.load_model(model), pd.get_dummies(NODES, prefix_sep="=", columns=["colour"])
    x = torch.tensor(columns[loaded.feature_names].values.astype("float32"))
    expected = 100 * loaded(x, torch.stack([torch.arange(117), torch.arange(3, 120)])).softmax(1).amax(1).detach()
    np.testing.assert_allclose(found.confidence, expected, atol=0.006)
    assert table(fedtd("predict", model / "model.safetensors", model / "graph").out).equals(found)


def test_a_new_graph_needs_no_labels_and_its_columns_are_matched_by_name(fedtd, model):
    whole = table(fedtd("predict", model, model / "graph").out)
    # Two of the three chains, in reverse. No node in them is blue.
    nodes = (
        NODES[KIND > 0][::-1].rename(columns={"a": " A"}).assign(extra=9)[["colour", "c", "extra", "name", "b", " A"]]
    )
    ran = fedtd("predict", model, write("new", nodes, EDGES[KIND[:-3] > 0]))
    assert ran.status == 0, ran.err
    pd.testing.assert_frame_equal(table(ran.out), whole[KIND > 0][::-1].reset_index(drop=True), atol=0.011)
    assert "left out: 'extra'" in ran.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("narrow", "lacks features that the model needs: 'b'"),
        ("synthetic", "takes 6 features, but the graph has 256"),
        ("narrow --out narrow/nodes.csv", "does not hold predictions"),
        ("narrow --out narrow", "must name a file"),
        ("narrow --set defense.tau=1", "cannot be set here"),
        ("narrow --model gcn", "file.py:name"),
    ],
)
def test_mistakes(fedtd, model, line, message):
    before = (write("narrow", NODES.drop(columns="b")) / "nodes.csv").read_bytes()
    ran = fedtd("predict", model, *line.split())
    assert ran.status == 2 and message in ran.err and not ran.out
    assert Path("narrow/nodes.csv").read_bytes() == before


def test_probabilities_have_a_column_for_each_class(fedtd, model):
    for _ in range(2):
        assert fedtd("predict --probabilities --out labels.csv", model, model / "graph").status == 0
    found = table(Path("labels.csv").read_text())
    shares = found.iloc[:, 3:].rename(columns=lambda name: name.removeprefix("probability."))
    assert sorted(shares) == sorted(LABELS) and np.allclose(shares.sum(axis=1), 1)
    assert list(shares.idxmax(axis=1)) == list(found.label.str.lstrip("'"))
    assert np.allclose(100 * shares.max(axis=1), found.confidence, atol=0.006)


def test_certified_labels_need_the_guard_and_grow_fewer_with_the_budget(fedtd, model):
    assert "no guard that certifies" in fedtd("predict --certified", model, model / "graph").err
    options = {"clients": 2, "rounds": 8, "attack": "none", "defense": "fedtd-guard", "set": {"data": COLUMNS}}
    fedtd_fast.run(dataset=model / "graph", out="guarded", **options)
    counts = []
    for more in ("--probabilities", "--set defense.certify_edges=50"):
        assert fedtd(f"predict --certified --out labels.csv {more} guarded", model / "graph").status == 0
        counts.append(table(Path("labels.csv").read_text()).certified.sum())
    assert counts[0] > counts[1]
    assert "certify_edges" in fedtd("predict --certified --set defense.certify_edges=x guarded", model / "graph").err


def test_no_label_is_certified_where_features_are_degrees(fedtd):
    data = write("bare", NODES[["name", "topic"]])
    columns = {"data.id_column": "name", "data.label_column": "topic"}
    fedtd_fast.run(dataset=data, clients=2, rounds=1, attack="none", defense="fedtd-guard", set=columns, out="guarded")
    assert "features are degrees" in fedtd("predict --certified guarded", data).err
