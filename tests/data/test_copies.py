"""Copies of a sample fall on one side of every split that we draw, and test data shape nothing that is trained on."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch_geometric.data import Data

import fedtd_fast
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.importers.federate import read_graph


@pytest.fixture
def coin_flips(tmp_path):
    """100 rows with random labels, five times each under ids of their own."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 10, (100, 12)), columns=list("abcdefghijkl"))
    rows = pd.concat([rows.assign(label=rng.integers(0, 2, 100))] * 5).sample(frac=1, random_state=0)
    rows.assign(id=range(500)).to_csv(tmp_path / "t.csv", index=False)
    return tmp_path / "t.csv"


def on_both_sides(data):
    trained, tested = ({row.numpy().tobytes() for row in rows} for rows in (data.clients.inputs, data.test_inputs))
    return len(trained & tested)


def test_repeated_coin_flips_cannot_be_predicted(build, coin_flips):
    assert on_both_sides(build(coin_flips, clients=2)) == 0
    result = fedtd_fast.run(dataset=coin_flips, clients=2, attack="none", defense="fedavg", rounds=10)
    assert result.accuracy < 75
    apart = build(coin_flips, clients=2, data__copies="apart")
    assert on_both_sides(apart) > 50 and any("inflates accuracy" in note for note in apart.notes)


def test_copies_share_the_key_of_a_hold_out(build, coin_flips):
    clients = build(coin_flips, clients=4).clients
    for original, row in zip(clients.originals(), clients.inputs, strict=True):
        assert original == clients.index[(clients.inputs == row).all(1)].min()


def test_copies_of_an_image_stay_together_in_any_format(build, tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 4, 4), np.uint8)):
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        for ending in ("png", "bmp", "tif"):
            Image.fromarray(pixels).save(folder / f"{number}.{ending}")
    data = build(tmp_path, clients=2)
    assert (on_both_sides(data), len(data.test_labels)) == (0, 12)


def shuffled(graph, label, rng):
    order = rng.permutation(len(graph))
    return Data(None, torch.tensor(order[np.array(graph.edges).T]), y=torch.tensor([label]), num_nodes=len(graph))


@pytest.mark.parametrize("settings", [{}, {"partition__overlap": 0.2}, {"data__split_seed": 1}])
def test_a_graph_has_one_role_in_any_order_of_its_nodes(build, settings):
    rng = np.random.default_rng(0)
    graphs = [shuffled(nx.path_graph(size), size % 2, rng) for size in range(2, 32) for _ in range(4)]
    clients = build(graphs, clients=5, **settings).clients
    roles = set(zip(clients.member_ptr.diff().tolist(), clients.roles.tolist(), strict=True))
    assert len(roles) == 30 and sum(role == Role.TRAIN for _, role in roles) == 21


def test_graphs_that_are_all_alike_are_split_with_a_warning(build):
    graphs = [shuffled(nx.path_graph(3), number % 2, np.random.default_rng(0)) for number in range(30)]
    assert any("too few differ" in note for note in build(graphs, clients=2).notes)


def test_gaps_are_filled_and_columns_scaled_from_the_training_rows(build, tmp_path):
    def trained_on(test_value):
        rows = {"a": [1, 3, None, 8, test_value], "label": [0, 1, 0, 1, 0], "split": ["train"] * 4 + ["test"]}
        pd.DataFrame(rows).to_csv(tmp_path / "t.csv", index=False)
        clients = build(tmp_path / "t.csv", clients=1, data__fill_gaps="mean").clients
        return clients.inputs.flatten().tolist(), clients.mean.item()

    assert trained_on(1000) == trained_on(-5) and trained_on(0)[1] == 4


def test_a_nodes_gap_is_filled_without_the_test_nodes(build):
    values = torch.cat([torch.tensor([torch.nan]), torch.arange(1.0, 50) ** 2])
    clients = build(Data(values[:, None], y=torch.arange(50) % 2), clients=1, data__fill_gaps="mean").clients
    visible = values[~clients.has_role(Role.CLEAN_TEST)]
    assert len(visible) == 40 and clients.features.to_dense()[0].item() == pytest.approx(visible.nanmean().item())


@pytest.mark.parametrize(("filling", "is_said"), [("mean", True), (0, False)])
def test_a_graph_that_is_only_labelled_says_where_its_filling_comes_from(build, filling, is_said):
    data = Data(torch.tensor([[torch.nan], *[[1.0]] * 19]), y=torch.arange(20) % 2)
    notes = read_graph(Config(dataset=data, set={"data.fill_gaps": filling})).notes
    assert any("come from this graph" in note for note in notes) == is_said
    assert not any("come from this graph" in note for note in build(data, clients=1, data__fill_gaps=filling).notes)
