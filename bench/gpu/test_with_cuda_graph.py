"""A FedAvg round against batched torch replayed as a CUDA graph, which spares that peer all work on the host.

A capture that fails can leave torch's stream and generator unusable, so these races have a stage of their own.
"""

import pytest

from bench.gpu.physics import ATTACKS, SPLITS, batched_torch, check_against, first_round
from bench.peers.batched_torch import recorded
from bench.ratios import Peer


def replayed(ours):
    try:
        return recorded(batched_torch(ours))
    except RuntimeError as error:
        pytest.skip(f"batched torch cannot be captured as a CUDA graph: {error}")


@ATTACKS
@SPLITS
def test_fedavg(hardware, race, clients, attack):
    if hardware.device.type != "cuda":
        pytest.skip("only a GPU has CUDA graphs")
    ours = first_round(hardware, clients, attack)
    peer = replayed(ours)
    check = check_against(peer, replayed, hardware, clients, attack)
    race(ours, {"batched torch, CUDA graph": Peer(peer, goal=3 if clients == 2000 else None, check=check)})
