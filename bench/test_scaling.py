"""Ten times the size against ten runs at one size, and FedTD against FedAvg with 100,000 clients."""

import functools

import pytest
import torch
from torch_geometric.data import Data

from bench.ratios import Peer
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation

FIXED = {"attack": "none", "device": "cpu", "threads": 1, "eval_every": 0, "rounds": 10**6}
# Tenfold growth may cost 13 times as much.
GOAL = round(10 / 13, 2)


def with_hub(degree):
    """One client, whose first node is joined to all the others. They form a path."""
    rng, leaves = torch.Generator().manual_seed(0), torch.arange(1, degree + 1)
    edges = torch.cat([torch.stack([0 * leaves, leaves]), torch.stack([leaves[:-1], leaves[1:]])], 1)
    x = (torch.rand(degree + 1, 64, generator=rng) < 0.1).float()
    return {"dataset": Data(x, edges, y=x[:, :4].argmax(1)), "clients": 1}


GROWING = {
    "nodes": lambda times: {"data.nodes": 50_000 * times, "clients": 500 * times},
    "hub": lambda times: with_hub(20_000 * times),
}


def set_up(options):
    return Federation(Config.from_options(FIXED | options))


def first_round(options):
    """With the set-up, of which a part waits for the first round."""
    return set_up(options).step()


def has_trained(*records):
    return all(record["non_finite"] == 0 and (record["weights"] or record["summary"]) for record in records)


@pytest.mark.parametrize("part", ["set-up", "round"])
@pytest.mark.parametrize("defense", ["fedavg", "fedtd"])
@pytest.mark.parametrize("growing", GROWING)
def test_tenfold(race, growing, defense, part):
    sizes = (GROWING[growing](times) | {"defense": defense} for times in (1, 10))
    small, large = (set_up(size).step if part == "round" else functools.partial(first_round, size) for size in sizes)
    race(large, {"a tenth, ten times": Peer(small, scale=10)}, check=has_trained, goal=GOAL)


def test_fedtd_with_100_000_clients(race):
    size = {"data.nodes": 1_000_000, "clients": 100_000}
    fedtd, fedavg = (set_up(size | {"defense": name}).step for name in ("fedtd", "fedavg"))
    race(fedtd, {"FedAvg": fedavg}, check=has_trained, goal=1 / 4)
