"""A round of FedAvg on whole graphs against a PyG loop, with the same model, optimiser, graphs and batch size."""

from dataclasses import replace

import pytest
import torch

from bench.peers.pyg_graph_loop import PygGraphLoop
from bench.test_rounds import MOST_DRAW_GAPS, MOST_GAP
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.importers.federate import federate

PROTOCOL = {
    **{"model": "gin", "attack": "none", "defense": "fedavg", "local_epochs": 1, "eval_every": 0},
    "data": {"train_share": 0.8, "validation_share": 0},
    "train": {"optimizer": "adam-kept", "learning_rate": 0.005, "weight_decay": 0, "batch_size": 32},
}
ONE_BATCH = 1000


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

    def step(end):
        return torch.cat([(end[name] - state[name]).flatten() for name in state if not name.endswith("eps")])

    def check(*_):
        # How often each side was timed has changed its moments, so both start afresh. Each draws its own batches.
        federation.clients.state.tensors.clear()
        ours, theirs, again = step(federation.task.export(first_round())), step(loop()()), step(loop(1)())
        assert (ours - theirs).norm() < MOST_DRAW_GAPS * (again - theirs).norm() + MOST_GAP * theirs.norm()
        # With one batch, nothing is left to chance.
        whole = Federation(replace(config, set=config.set | {"train.batch_size": ONE_BATCH}))
        whole.step()
        ours, theirs = step(whole.task.export(whole.model)), step(PygGraphLoop(graphs, state, 0.005, ONE_BATCH)())
        assert (ours - theirs).norm() < MOST_GAP * theirs.norm()

    race(first_round, {"PyG loop": loop()}, check=check, goal=goal)
