"""A round of FedAvg on whole graphs against a PyG loop, with the same model, optimiser, graphs and batch size."""

import pytest
import torch

from bench.peers.pyg_graph_loop import PygGraphLoop
from bench.test_rounds import MOST_DRAW_GAPS, MOST_GAP
from fedtd_fast.config import Config
from fedtd_fast.data.federate import federate
from fedtd_fast.engine.federation import Federation

PROTOCOL = {
    **{"model": "gin", "attack": "none", "defense": "fedavg", "local_epochs": 1, "eval_every": 0},
    "data": {"train_share": 0.8, "validation_share": 0},
    "train": {"optimizer": "adam-kept", "learning_rate": 0.005, "weight_decay": 0, "batch_size": 32},
}


@pytest.mark.parametrize(
    ("dataset", "clients", "goal"), [("nci1", 10, 3), ("nci1", 500, 15), ("proteins", 10, 3), ("proteins", 500, 15)]
)
def test_fedavg(race, data_root, dataset, clients, goal):
    options = {"dataset": dataset, "data_root": data_root, "clients": clients, "device": "cpu", "threads": 1}
    config = Config.from_options(PROTOCOL | options | {"engine": "native"})
    federation = Federation(config)
    start = federation.model
    state = federation.task.export(start)

    def first_round():
        federation.model, federation.history = start, []
        federation.step()
        return federation.model

    graphs = federate(config).clients

    def loop(seed=0):
        return PygGraphLoop(graphs, state, 0.005, 32, seed)

    def check(*_):
        # How often each side was timed has changed its moments, so both start afresh. Each draws its own batches.
        federation.task.state.clear()
        ends = federation.task.export(first_round()), loop()(), loop(1)()
        ours, theirs, again = (torch.cat([(end[name] - state[name]).flatten() for name in ends[1]]) for end in ends)
        assert (ours - theirs).norm() < MOST_DRAW_GAPS * (again - theirs).norm() + MOST_GAP * theirs.norm()
        assert float(ours.norm() / theirs.norm()) == pytest.approx(1, abs=0.1)

    race(first_round, {"PyG loop": loop()}, check=check, goal=goal)
