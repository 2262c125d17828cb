"""With dropout off, the benchmarks' baselines compute the round that we do."""

import contextlib

import pytest
import torch

from bench.peers import batched_torch
from bench.peers.pyg_loop import PygLoop
from bench.test_rounds import FirstRound
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.importers.federate import federate


def one_round(model):
    options = {"attack": "none", "defense": "fedavg", "clients": 3, "partition": "louvain", "device": "cpu"}
    config = Config.from_options(options | {"model": model, "data.nodes": 200, "model.dropout": 0})
    federation = Federation(config)
    start = federation.task.export(federation.model)
    federation.step()
    return federate(config).clients.without_test(), start, federation.task.export(federation.model)


@pytest.mark.parametrize("model", ["gcn", "sage", "gat"])
def test_pyg_loop(model):
    clients, start, ours = one_round(model)
    theirs = PygLoop(clients, start, model, 0.0)()
    # A gradient that is zero but for rounding, as that of GAT's att_dst can be, takes a full step under Adam.
    for name in (name for name in ours if "att_dst" not in name):
        torch.testing.assert_close(theirs[name], ours[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("dense_from", [0, 1])
def test_batched_torch(monkeypatch, dense_from):
    monkeypatch.setattr(batched_torch, "DENSE_FROM", dense_from)
    clients, start, ours = one_round("gcn")
    torch.testing.assert_close(batched_torch.BatchedTorch(clients, start, 0.0)(), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("peer", ["batched_torch", "pyg_loop"])
@pytest.mark.parametrize("steps", [4, 5])
def test_the_check_of_an_attacked_round_notices_a_skipped_step(peer, steps):
    torch.manual_seed(0)
    options = {"data.nodes": 300, "attack": "renyi", "attack.generator_steps": 2, "attack.poison_rate": 0.05}
    ours = FirstRound(None, "synthetic", 3, local_epochs=steps, **options)
    theirs = getattr(ours, peer)()
    with pytest.raises(AssertionError) if steps < 5 else contextlib.nullcontext():
        theirs.check(ours(), theirs.call())
