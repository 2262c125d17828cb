import shutil

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from PIL import Image
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.errors import InputError

WORDS = ["train", " Train", "val", "TEST", ""] * 6
ROLES = [Role.TRAIN, Role.TRAIN, Role.VALIDATION, Role.CLEAN_TEST | Role.ATTACK_TEST, Role.UNUSED] * 6
PLACE = torch.arange(30) % 5
MASKS = {"train_mask": PLACE < 2, "val_mask": PLACE == 2, "test_mask": PLACE == 3}


def ring(**attributes):
    """Node v's feature is v."""
    edges = torch.stack([torch.arange(30), torch.arange(30).roll(1)])
    return Data(torch.arange(30.0)[:, None], edges, y=torch.arange(30) % 2, **attributes)


def as_networkx():
    graph = nx.cycle_graph(30)
    for node, word in enumerate(WORDS):
        graph.nodes[node].update(x=node + 0.5, label=node % 2, split=word or None)
    return graph


@pytest.mark.parametrize(
    "dataset",
    [
        ring(**MASKS),
        ring(**{name: mask.int()[:, None] for name, mask in MASKS.items()}),
        ring(**{name: mask.nonzero().flatten() for name, mask in MASKS.items()}),
        ring(split=WORDS),
        ring(**{f"idx_{name[:-5]}": mask.nonzero().flatten() for name, mask in MASKS.items()}),
        [ring(**MASKS), ring(split=WORDS)],
        as_networkx(),
    ],
)
def test_each_node_keeps_its_given_role(build, dataset):
    data = build(dataset, clients=3)
    assert (
        data.settings["data.split"] == "given"
        and data.clients.features.width == 1
        and not any("unused" in note for note in data.notes)
    )
    assert data.clients.roles.tolist() == [ROLES[int(node)] for node in data.clients.features.to_dense()]


def roles_by_node(data):
    return data.clients.roles[data.clients.features.to_dense()[:, 0].argsort()].tolist()


def tables(folder, **columns):
    """The ids are not the rows' numbers."""
    nodes = {"id": [f"n{node}" for node in range(30)], "x": np.arange(30) + 0.5, "label": np.arange(30) % 2}
    pd.DataFrame(nodes | columns).to_csv(folder / "nodes.csv", index=False)
    (folder / "edges.csv").write_text("source,target\nn0,n1\n")
    return folder


FLAGS = {name: mask.numpy() for name, mask in MASKS.items()}
LISTS = {name[:-5]: np.flatnonzero(mask) for name, mask in FLAGS.items()}
ARRAYS = {"x": np.arange(30.0)[:, None], "y": np.arange(30) % 2, "edges": [[0, 1]]}


@pytest.mark.parametrize(
    "columns",
    [{"split": WORDS}, {"Subset": WORDS}, FLAGS, {f"is_{name[:-5]}": mask + 0 for name, mask in FLAGS.items()}],
)
def test_columns_give_the_split(build, tmp_path, columns):
    data = build(tables(tmp_path, **columns), clients=3)
    assert roles_by_node(data) == ROLES and data.feature_names == ("x",)
    assert roles_by_node(build(tmp_path, clients=3, data__split="random")) != ROLES


@pytest.mark.parametrize("columns", [{"test": np.arange(30) % 2}, {"split": np.arange(30) / 7}])
def test_a_column_that_only_sounds_like_a_split_is_none(build, tmp_path, columns):
    assert build(tables(tmp_path, **columns), clients=3).settings["data.split"] == "random"


def test_a_split_in_unknown_codes_is_refused(build, tmp_path):
    with pytest.raises(InputError, match=r"row 2, column 'split'.* got '0'.*data.split=random"):
        build(tables(tmp_path, split=np.arange(30) % 3), clients=3)


@pytest.mark.parametrize(
    "files",
    [
        {f"{name}.txt": "".join(f"n{node}\n" for node in nodes) for name, nodes in LISTS.items()},
        {f"splits/{name}_ids.csv": "ID\r\n" + "".join(f"n{n}\r\n" for n in nodes) for name, nodes in LISTS.items()},
        {"split.csv": "Our split\n\nid;split\n" + "".join(f"n{node};{WORDS[node]}\n" for node in reversed(range(30)))},
        {f"{name}.npy": mask for name, mask in FLAGS.items()},
        {"town_split_0.npz": FLAGS, "town_split_1.npz": {name: mask[::-1] for name, mask in FLAGS.items()}},
    ],
)
def test_files_beside_the_tables_give_the_split(build, tmp_path, files):
    for name, content in files.items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            np.savez(path, **content) if isinstance(content, dict) else np.save(path, content)
    assert roles_by_node(build(tables(tmp_path), clients=3)) == ROLES


@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_of_several_splits_is_used_unless_another_is_picked(build, tmp_path, axis):
    masks = {f"{name}s": np.stack([np.roll(mask, by) for by in range(4)], axis) for name, mask in FLAGS.items()}
    np.savez(path := tmp_path / "g.npz", **ARRAYS, **masks)
    assert roles_by_node(build(path, clients=3)) == ROLES
    assert roles_by_node(build(path, clients=3, data__split_number=2)) == np.roll(ROLES, 2).tolist()
    with pytest.raises(InputError, match="the splits are 0 to 3"):
        build(path, data__split_number=4)


def test_matlabs_lists_may_count_from_one(build, tmp_path):
    lists = {f"{name}Idx": nodes + 1.0 for name, nodes in LISTS.items()}
    scipy.io.savemat(tmp_path / "g.mat", ARRAYS | {"edges": [[1, 30]]} | lists)
    assert roles_by_node(build(tmp_path / "g.mat", clients=3, data__first_node=1)) == ROLES


@pytest.mark.parametrize(
    ("names", "roles"),
    [
        (["test_mask"], [1, 1, 1, 12, 1]),
        (["train_mask"], [1, 1, 12, 12, 12]),
        (["train_mask", "val_mask"], [1, 1, 12, 0, 0]),
    ],
)
def test_a_split_may_leave_one_part_unsaid(build, names, roles):
    assert roles_by_node(build(ring(**{name: MASKS[name] for name in names}), clients=3)) == roles * 6


def test_whole_graphs_keep_their_given_roles(build):
    graphs = [Data(torch.tensor([[n], [n]]), y=torch.tensor(n % 2), split=word) for n, word in enumerate(WORDS)]
    assert build(graphs, clients=1).clients.roles.tolist() == ROLES


def test_a_plain_table_keeps_its_given_split(build, tmp_path):
    data = build(tables(tmp_path, split=WORDS) / "nodes.csv", clients=1)
    assert data.clients.index.numel() == 12 and data.feature_names == ("x",)
    tested = (data.test_inputs * data.clients.std + data.clients.mean).flatten()
    np.testing.assert_allclose(tested, LISTS["test"] + 0.5, atol=1e-5)


def test_images_keep_their_folders_split(build, tmp_path):
    for number in range(30):
        (folder := tmp_path / ("Training", "Testing", "valid")[number % 3] / str(number % 2)).mkdir(0o777, True, True)
        Image.new("L", (4, 4), number).save(folder / f"{number}.png")
    data = build(tmp_path, clients=1)
    tested = (data.test_inputs * data.clients.std + data.clients.mean)[:, 0, 0, 0] * 255
    assert sorted(tested.round().tolist()) == list(range(1, 30, 3)) and len(data.clients.labels) == 10


def test_a_split_from_its_own_seed_holds_for_every_seed_and_partition(build):
    runs = ({"seed": 0, "clients": 1}, {"seed": 5, "clients": 3, "partition": "dirichlet"})
    first, second = (roles_by_node(build(ring(), data__split_seed=7, **options)) for options in runs)
    assert first == second and first.count(Role.TRAIN) == 18


def test_the_split_is_part_of_the_fingerprint(build):
    both = (ring(split=words) for words in (WORDS, WORDS[::-1]))
    assert len({build(dataset, clients=3, data__split="given").fingerprint for dataset in both}) == 2


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ("synthetic", "no split of their own"),
        (ring(), "no split of their own"),
        (ring(**MASKS | {"val_mask": PLACE == 3}), "item 3, .* another part of the split"),
        (ring(**MASKS | {"test_mask": torch.ones(7).bool()}), "a flag for each of the 30"),
        (ring(train_mask=PLACE < 9), "all its labels on one side"),
        ([ring(**MASKS), ring()], "only one of it and the first"),
        (ring(split=[*WORDS[:-1], "tset"]), "item 29, .* 'tset'"),
        (ring(split=WORDS[:7]), "one value for each of 30"),
    ],
)
def test_a_broken_split_is_refused(build, dataset, cause):
    with pytest.raises(InputError, match=cause):
        build(dataset, clients=3, data__split="given")


def test_coras_published_split_is_pygs(build, data_root, tmp_path):
    shutil.copytree(data_root / "Cora" / "raw", tmp_path / "Cora" / "raw")
    theirs, ours = Planetoid(tmp_path, "Cora")[0], build("cora", clients=1, data__split="given").clients
    for name, role in (("train_mask", Role.TRAIN), ("val_mask", Role.VALIDATION), ("test_mask", Role.CLEAN_TEST)):
        assert np.array_equal(ours.has_role(role), theirs[name])
