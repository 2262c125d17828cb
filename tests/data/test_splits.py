import shutil

import networkx as nx
import numpy as np
import pytest
import torch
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
        [ring(**MASKS), ring(split=WORDS)],
        as_networkx(),
    ],
)
def test_each_node_keeps_its_given_role(build, dataset):
    data = build(dataset, clients=3, data__split="given")
    assert data.clients.features.width == 1 and not any("unused" in note for note in data.notes)
    assert data.clients.roles.tolist() == [ROLES[int(node)] for node in data.clients.features.to_dense()]


def test_the_split_is_part_of_the_fingerprint(build):
    both = (ring(split=words) for words in (WORDS, WORDS[::-1]))
    assert len({build(dataset, clients=3, data__split="given").fingerprint for dataset in both}) == 2


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ("synthetic", "no split of their own"),
        (ring(), "needs train_mask and test_mask"),
        (ring(**MASKS | {"val_mask": PLACE == 3}), "node 3, .* another part of the split"),
        (ring(**MASKS | {"test_mask": torch.zeros(30, 10)}), "holds 10 splits"),
        (ring(**MASKS | {"test_mask": torch.ones(7).bool()}), "a flag for each of the 30"),
        (ring(**MASKS | {"test_mask": PLACE > 9}), "no client has a test node"),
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
