"""A FedAvg round of a million clients with ten nodes each, beside ten rounds of a tenth as many."""

from bench.ratios import Peer
from bench.test_scaling import has_trained, set_up


def test_fedavg(hardware, race):
    options = {"defense": "fedavg", "device": str(hardware.device), "threads": None}
    counts = (clients // hardware.shrink**2 for clients in (1_000_000, 100_000))
    million, tenth = (set_up(options | {"clients": count, "data.nodes": 10 * count}).step for count in counts)
    race(million, {"a tenth, ten times": Peer(tenth, scale=10)}, check=has_trained)
