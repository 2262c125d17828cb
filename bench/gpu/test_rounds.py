"""A whole round against batched torch and the PyG loop on the same GPU, with many tiny clients and with ten large ones.

It runs on Physics if FEDTD_DATA holds it, and otherwise on a generated graph of the same size.
"""

import functools
import os
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from bench.peers.batched_torch import BatchedTorch, recorded
from bench.ratios import Peer
from bench.test_rounds import FirstRound
from fedtd_fast.importers.federate import federate

HAS_PHYSICS = "FEDTD_DATA" in os.environ and Path(os.environ["FEDTD_DATA"], "Physics").is_dir()
SPLITS = pytest.mark.parametrize(
    ("clients", "partition"),
    [(2000, "metis"), (10, "louvain")],
    ids=lambda value: f"{'Physics' if HAS_PHYSICS else 'generated'}-{value}" if isinstance(value, int) else value,
)
# The loop trains these few, and is charged for all.
SAMPLED_CLIENTS = 3
# Without dropout, as a share of the step. It is not 0, because Adam makes a whole step of a gradient's rounding error.
MOST_GAP = 0.01
# With dropout, as a multiple of the gap between two of the peer's own draws.
MOST_DRAW_GAPS = 1.2


class GpuRound(FirstRound):
    def export(self, model):
        return self._task.export(model)


@functools.cache
def first_round(hardware, clients, partition, defense, **others):
    options = {"defense": defense, "partition": partition, "device": str(hardware.device), "train.optimizer": "adamw"}
    if HAS_PHYSICS and hardware.shrink == 1:
        return GpuRound(os.environ["FEDTD_DATA"], "physics", clients, **options | others)
    options |= {"data.nodes": 34_493 // hardware.shrink, "data.features": 8_415 // hardware.shrink}
    options |= {"data.classes": 5, "data.words": 33, "data.degree": 14.4}
    return GpuRound(None, "synthetic", max(10, clients // hardware.shrink), **options | others)


def batched_peers(ours):
    """Plain, and replayed as a CUDA graph, which spares it all of Python's and torch's work on the host."""
    device = ours.start.device
    plain = BatchedTorch(federate(ours.config).clients.without_test().to(device), ours.state, ours.dropout)
    return {"batched torch": plain} | ({"batched torch, CUDA graph": recorded(plain)} if device.type == "cuda" else {})


def step_of(ours, end):
    return torch.cat([(end[name].cpu() - start).flatten() for name, start in ours.state.items()])


def assert_same_without_dropout(hardware, clients, partition):
    ours = first_round(hardware, clients, partition, "fedavg", **{"model.dropout": 0})
    step = step_of(ours, ours.export(ours()))
    for name, peer in batched_peers(ours).items():
        assert (step - step_of(ours, peer())).norm() < MOST_GAP * step.norm(), name


def same_but_for_dropout(ours, peer):
    def check(model, theirs):
        timed = step_of(ours, theirs)
        assert (step_of(ours, ours.export(model)) - timed).norm() < MOST_DRAW_GAPS * (
            step_of(ours, peer()) - timed
        ).norm()

    return check


def print_profile(ours, capsys):
    """Where a round's time goes, by kernel on the GPU and by operation on the host."""
    if ours.start.device.type != "cuda":
        return
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiled:
        ours()
    with capsys.disabled():
        for order in ("self_device_time_total", "self_cpu_time_total"):
            print("\n" + profiled.key_averages().table(sort_by=order, row_limit=10, max_name_column_width=70))


@SPLITS
def test_fedavg(hardware, race, capsys, clients, partition):
    ours = first_round(hardware, clients, partition, "fedavg")
    goal = 10 if clients == 2000 else None
    peers = {
        name: Peer(peer, goal=goal, check=same_but_for_dropout(ours, peer))
        for name, peer in batched_peers(ours).items()
    }
    race(ours, peers | {"PyG loop": ours.pyg_loop(sample=SAMPLED_CLIENTS)})
    print_profile(ours, capsys)
    assert_same_without_dropout(hardware, clients, partition)


@SPLITS
def test_fedtd(hardware, race, capsys, clients, partition):
    """Batched torch has no L_ESC and no reports, so only the loop can play this round."""
    ours = first_round(hardware, clients, partition, "fedtd")
    race(ours, {"PyG loop": ours.pyg_loop(sample=SAMPLED_CLIENTS)})
    print_profile(ours, capsys)
