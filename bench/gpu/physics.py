"""The rounds that the GPU's benchmarks play: on Physics if FEDTD_DATA holds it, and otherwise on a graph like it."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from bench.peers.batched_torch import BatchedTorch
from bench.test_rounds import FirstRound
from fedtd_fast.config import Config
from fedtd_fast.importers.federate import read_graph

HAS_PHYSICS = "FEDTD_DATA" in os.environ and Path(os.environ["FEDTD_DATA"], "Physics").is_dir()
NODES, FEATURES, CLASSES, DEGREE = 34_493, 8_415, 5, 14.4
# Measured on Physics: how many nodes have its commonest word, its third commonest, and so on.
NODES_BY_RANK = {1: 10_464, 3: 10_034, 10: 7_043, 20: 5_044, 50: 3_151, 100: 2_072, 200: 1_284, 500: 531}
NODES_BY_RANK |= {1_000: 212, 2_000: 62, 4_000: 11, 8_000: 1}
# The number of a node's words is close to log-normal: the mean number of draws, and the deviation of its logarithm.
DRAWS, LENGTH_SPREAD = 36, 0.68
# The share of them that tell the node's class.
SIGNAL = 0.3

SPLITS = pytest.mark.parametrize(
    "clients", [2000, 10], ids=lambda count: f"{'Physics' if HAS_PHYSICS else 'generated'}-{count}"
)
ATTACKS = pytest.mark.parametrize("attack", ["none", "renyi"])
# Without dropout, as a share of the step. It is not 0, because Adam makes a whole step of a gradient's rounding error.
MOST_GAP = 0.01
# With dropout, as a multiple of the gap between two of the peer's own draws.
MOST_DRAW_GAPS = 1.2


@functools.cache
def like_physics(shrink=1):
    """The synthetic graph, with Physics's skew of words: its few long columns and rows set a GPU's critical path."""
    nodes, features, rng = NODES // shrink, FEATURES // shrink, np.random.default_rng(0)
    graph = read_graph(Config.from_options({"data.nodes": nodes, "data.classes": CLASSES, "data.degree": DEGREE}))
    ranks = np.linspace(1, FEATURES, features)
    counts = np.exp(np.interp(np.log(ranks), np.log([*NODES_BY_RANK]), np.log([*NODES_BY_RANK.values()])))
    # A word counts once for a node, however often it is drawn.
    rates = -np.log1p(-counts / NODES)
    lengths = rng.poisson(DRAWS * rng.lognormal(-(LENGTH_SPREAD**2) / 2, LENGTH_SPREAD, nodes))
    owners = np.repeat(np.arange(nodes), np.maximum(1, lengths))
    words = rng.choice(features, len(owners), p=rates / rates.sum())
    # Among words of about one rank, each class has its own.
    of_class = np.minimum(words - words % CLASSES + graph.labels[owners], features - 1)
    words = rng.permutation(features)[np.where(rng.random(len(owners)) < SIGNAL, of_class, words)]
    pairs = torch.from_numpy(np.stack(np.divmod(np.unique(owners * features + words), features)))
    x = torch.sparse_coo_tensor(pairs, torch.ones(pairs.shape[1]), (nodes, features), check_invariants=True)
    edges = torch.from_numpy(np.stack(graph.adjacency.nonzero())).long()
    return Data(x, edges, y=torch.from_numpy(graph.labels).long())


@functools.cache
def first_round(hardware, clients, attack="none", **others):
    options = {"attack": attack, "device": str(hardware.device), "train.optimizer": "adamw"} | others
    if HAS_PHYSICS and hardware.shrink == 1:
        return FirstRound(os.environ["FEDTD_DATA"], "physics", clients, **options)
    options["partition"] = "metis" if clients >= 1000 else "louvain"
    return FirstRound(None, like_physics(hardware.shrink), max(10, clients // hardware.shrink), **options)


def batched_torch(ours):
    return BatchedTorch(ours.clients(), ours.state, ours.dropout)


def check_against(peer, make_peer, hardware, clients, attack):
    """The check for a FedAvg round's race with `peer`, which is `make_peer(round)`."""

    def check(model, theirs):
        ours = first_round(hardware, clients, attack)
        timed = ours.step_to(theirs)
        assert (ours.step_to(model) - timed).norm() < MOST_DRAW_GAPS * (ours.step_to(peer()) - timed).norm()
        exact = first_round(hardware, clients, attack, **{"model.dropout": 0})
        step = exact.step_to(exact())
        assert (step - exact.step_to(make_peer(exact)())).norm() < MOST_GAP * step.norm()

    return check


def has_moved(ours):
    """The check for a round that no peer can play. tests/test_on_gpu.py compares such rounds with the CPU's."""
    return lambda model, _: bool(model.isfinite().all()) and not torch.equal(model, ours.start)
