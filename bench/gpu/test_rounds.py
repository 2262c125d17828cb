"""A whole round against batched torch and the PyG loop on the same GPU, with 2,000 clients and with ten."""

import pytest
from torch.profiler import ProfilerActivity, profile

from bench.gpu.physics import ATTACKS, SPLITS, batched_torch, check_against, first_round, has_moved
from bench.ratios import Peer
from bench.test_own_training import SmallUnits

# The loop trains these few, and is charged for all.
SAMPLED_CLIENTS = 3


@pytest.fixture
def print_profile(capsys):
    """Where a round's time goes, by kernel on the GPU and by operation on the host. A failed check cannot lose it."""

    def show(ours):
        if ours.start.device.type != "cuda":
            return
        ours()
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiled:
            ours()
        with capsys.disabled():
            for order in ("self_device_time_total", "self_cpu_time_total"):
                print("\n" + profiled.key_averages().table(sort_by=order, row_limit=10, max_name_column_width=70))

    return show


@ATTACKS
@SPLITS
def test_fedavg(hardware, race, print_profile, clients, attack):
    ours = first_round(hardware, clients, attack)
    print_profile(ours)
    peer = batched_torch(ours)
    check = check_against(peer, batched_torch, hardware, clients, attack)
    race(ours, {"batched torch": Peer(peer, goal=10 if clients == 2000 else None, check=check)})


@ATTACKS
@SPLITS
@pytest.mark.parametrize("defense", ["fedtd", "fedtd-guard", SmallUnits], ids=["fedtd", "guard", "own loss"])
def test_cost_in_fedavg_rounds(hardware, race, print_profile, defense, clients, attack):
    """Batched torch can play none of these rounds."""
    ours = first_round(hardware, clients, attack, defense=defense, engine="auto")
    print_profile(ours)
    race(ours, {"FedAvg": first_round(hardware, clients, attack)}, check=has_moved(ours))


@SPLITS
@pytest.mark.parametrize("defense", ["fedavg", "fedtd"])
def test_against_the_loop(hardware, race, defense, clients):
    ours = first_round(hardware, clients, "none", defense=defense)
    race(ours, {"PyG loop": ours.pyg_loop(sample=SAMPLED_CLIENTS)})
