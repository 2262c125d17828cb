"""Link prediction against PyG: the time of a round, and the AUC of one client beside PyG's own recipe."""

import statistics

import numpy as np
import pytest
import torch
from torch_geometric import seed_everything

import fedtd_fast
from bench.peers.pyg_link_loop import PygLinkLoop, recipe_auc
from bench.test_rounds import MOST_DRAW_GAPS, MOST_GAP
from fedtd_fast.config import Config
from fedtd_fast.importers.federate import read_graph

CLEAN = {"task": "links", "attack": "none", "defense": "fedavg", "eval_every": 0, "device": "cpu", "threads": 1}
SEEDS = range(3)


# Louvain would leave few of 1,000 clients enough edges to take part.
@pytest.mark.parametrize(
    ("dataset", "partition", "clients", "goal"),
    [("cora", "louvain", 10, 4), ("pubmed", "louvain", 10, 4), ("pubmed", "metis", 1000, 20)],
)
def test_fedavg(race, data_root, dataset, partition, clients, goal):
    options = {"dataset": dataset, "data_root": data_root, "partition": partition, "clients": clients}
    federation = fedtd_fast.Federation(**CLEAN | options)
    start, state, used = federation.model, federation.state_dict(), federation.task.settings
    training = used["train.learning_rate"], used["model.dropout"], federation.config.local_epochs
    loop = PygLinkLoop(federation.task.clients, state, *training)

    def first_round():
        federation.model, federation.history = start, []
        federation.step()
        return federation.state_dict()

    def check(*_):
        # Each side draws its own dropout and non-links.
        ends = first_round(), loop(), loop()
        ours, theirs, again = (torch.cat([(end[name] - state[name]).flatten() for name in state]) for end in ends)
        assert (ours - theirs).norm() < MOST_DRAW_GAPS * (again - theirs).norm() + MOST_GAP * theirs.norm()

    race(first_round, {"PyG loop": loop}, check=check, goal=goal)


@pytest.mark.parametrize("dataset", ["cora", "citeseer"])
def test_one_client_is_as_good_as_the_recipe(data_root, dataset):
    graph, theirs = read_graph(Config(dataset, data_root)), []
    x, edge_index = torch.from_numpy(graph.features.toarray()), torch.from_numpy(np.stack(graph.adjacency.nonzero()))
    for seed in SEEDS:
        seed_everything(seed)
        theirs.append(recipe_auc(x, edge_index.long()))
    ours = [fedtd_fast.run(**CLEAN, dataset=dataset, data_root=data_root, clients=1, seed=seed).auc for seed in SEEDS]
    print(f"{dataset}: AUC {statistics.fmean(ours):.1f}, and {statistics.fmean(theirs):.1f} by PyG's recipe")
    assert statistics.fmean(ours) > statistics.fmean(theirs) - 2
