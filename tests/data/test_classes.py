"""No class is empty, and a target is the class that the user names."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from torch_geometric.data import Data

import fedtd_fast
from fedtd_fast.data.classes import class_number, class_setting
from fedtd_fast.errors import InputError
from fedtd_fast.storage import migrations

RING = np.stack([np.arange(60), np.roll(np.arange(60), 1)])
FEATURES = np.random.default_rng(0).random((60, 3))


def npz(labels, folder, **more):
    np.savez(folder / "g.npz", x=FEATURES, y=labels, edge_index=RING, **more)
    return folder / "g.npz"


def pyg(labels, _):
    return Data(torch.tensor(FEATURES), torch.tensor(RING), y=torch.tensor(labels))


def tables(labels, folder):
    pd.DataFrame({"id": range(60), "a": FEATURES[:, 0], "label": labels}).to_csv(folder / "nodes.csv", index=False)
    pd.DataFrame({"source": RING[0], "target": RING[1]}).to_csv(folder / "edges.csv", index=False)
    return folder


def networkx(labels, _):
    graph = nx.cycle_graph(60)
    nx.set_node_attributes(graph, dict(enumerate(labels.tolist())), "label")
    return graph


@pytest.mark.parametrize("write", [npz, pyg, tables, networkx, lambda labels, _: [pyg(labels, _)] * 2])
@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([1, 2, 3], "1 2 3"),
        ([0, 2, 7], "0 2 7"),
        ([10, 20, 10**6], "10 20 1000000"),
        ([0, 1, 2, 255], "0 1 2"),
        ([1, 2, 65535], "1 2"),
        ([0, 1, -100], "0 1"),
        ([1, 2, -1], "1 2"),
        ([0, 255], "0 255"),
        ([0, 128, 255], "0 128 255"),
    ],
)
def test_the_classes_are_the_labels_that_occur(build, tmp_path, write, values, names):
    data = build(write(np.resize(values, 60), tmp_path), clients=1)
    assert list(data.class_names) == names.split()
    numbers = [names.split().index(str(value)) if str(value) in names.split() else -1 for value in values]
    assert data.clients.labels[:60].tolist() == np.resize(numbers, 60).tolist()


def test_a_column_of_one_hot_labels_may_be_empty(build, tmp_path):
    data = build(npz(np.eye(4)[np.resize([1, 3], 60)], tmp_path, class_names=list("abcd")), clients=1)
    assert data.class_names == ("b", "d")


def test_matlabs_classes_may_skip_a_number(build, tmp_path):
    scipy.io.savemat(tmp_path / "g.mat", {"A": np.eye(60, k=1), "y": np.resize([0, 4], 60)})
    assert build(tmp_path / "g.mat", clients=1).class_names == ("0", "4")


def test_a_class_outside_the_largest_component_goes_with_its_nodes(build):
    data = pyg(np.r_[np.resize([1, 2], 59), 0], None)
    data.edge_index = data.edge_index[:, 1:59]
    found = build(data, clients=1, data__largest_component=True)
    assert (found.class_names, found.clients.labels[:2].tolist()) == (("1", "2"), [0, 1])


@pytest.mark.parametrize(
    ("names", "given", "number"),
    [
        ("1 2 3", 1, 0),
        ("1 2 3", "3", 2),
        ("1 2 3", 0, 0),
        ("1 2 3", "#1", 1),
        ("-1 0 1", 0, 1),
        ("-1 1", -1, 0),
        ("01 02 03", 2, 1),
        ("cat dog", 1, 1),
        ("cat dog", "DOG", 1),
        ("#1 #2", "#1", 0),
    ],
)
def test_a_target_is_a_name_before_it_is_a_number(names, given, number):
    names = names.split()
    assert class_number(given, names) == number
    assert [class_number(class_setting(at, names), names) for at in range(len(names))] == list(range(len(names)))


@pytest.mark.parametrize(
    ("given", "cause"), [(1, "no class has that name.* named '2', write attack.target=#1"), (3, "0 to 2"), ("x", "'x'")]
)
def test_a_target_that_names_no_class_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        class_number(given, ["0", "2", "5"])


@pytest.mark.parametrize(
    ("dataset", "settings", "target"), [("./town", {}, "#1"), ("g.npz", {}, 1), ("g.npz", {"data.no_label": []}, "#1")]
)
def test_the_target_in_a_config_of_format_1_keeps_its_class(dataset, settings, target):
    saved = {"format_version": 1, "dataset": dataset, "attack.target": 1} | settings
    assert migrations.upgraded_config(saved)[0]["attack.target"] == target


def test_a_run_aims_at_the_named_class_and_its_config_repeats_it(tmp_path):
    options = {"dataset": tables(np.resize([1, 2, 3], 60), tmp_path), "clients": 3, "rounds": 2, "attack": "label-flip"}
    named, numbered = (fedtd_fast.run(**options, set={"attack.target": target}) for target in (2, "#1"))
    assert named.config == numbered.config and str(named.config["set"]["attack.target"]) == "2"
    assert fedtd_fast.run(**named.config).config == named.config
