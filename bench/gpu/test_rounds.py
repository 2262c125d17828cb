"""A whole round against the PyG loop and batched torch on the same GPU, with many tiny clients and with ten large ones.

With FEDTD_DATA set it runs on Physics, and otherwise on a generated graph of the same size.
"""

import os

import pytest

from bench.ratios import Peer
from bench.test_rounds import FirstRound


def first_round(hardware, clients, defense):
    options = {"defense": defense, "device": str(hardware.device)}
    if os.environ.get("FEDTD_DATA") and hardware.shrink == 1:
        return FirstRound(os.environ["FEDTD_DATA"], "physics", clients, **options)
    options |= {"data.nodes": 34_493 // hardware.shrink, "data.features": 8_415 // hardware.shrink}
    options |= {"data.classes": 5, "data.words": 33, "data.degree": 14.4}
    return FirstRound(None, "synthetic", max(10, clients // hardware.shrink), **options)


@pytest.mark.parametrize("clients", [10, 2000])
def test_fedavg(hardware, race, clients):
    ours = first_round(hardware, clients, "fedavg")
    race(ours, {"PyG loop": ours.pyg_loop(), "batched torch": ours.batched_torch()})


@pytest.mark.parametrize(("clients", "goals"), [(10, (None, None)), (2000, (300, 10))], ids=["10", "2000"])
def test_fedtd(hardware, race, clients, goals):
    """Batched torch has no L_ESC and no reports, so it plays a round of FedAvg, which is much less work."""
    ours, plain = first_round(hardware, clients, "fedtd"), first_round(hardware, clients, "fedavg")
    batched = plain.batched_torch()
    lighter = Peer(batched.call, goal=goals[1], check=lambda _, theirs: batched.check(plain(), theirs))
    race(ours, {"PyG loop": ours.pyg_loop(goal=goals[0]), "batched torch, FedAvg": lighter})
