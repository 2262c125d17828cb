"""A server for one defense or chain, with no clients behind it."""

import numpy as np
import pytest
import torch

from bench.peers import byzfl_aggregators
from fedtd_fast import settings
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Round, Setup
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.models.layout import Entry, Layout
from fedtd_fast.updates import DenseUpdates


class Server:
    """Calling it plays a round on a matrix of updates. The model is a body, then a 2 x 3 output layer and its bias."""

    HEAD = slice(-8, -2)

    def __init__(self, name, shape, *, assumed=0, population=None, layout=None, granted=None, **options):
        count, width = shape
        body, head = Entry("body", (width - 8,), 0), Entry("head.weight", (2, 3), width - 8)
        layout = layout or Layout((body, head, Entry("head.bias", (2,), width - 2)), classes=2)
        setup = Setup(
            "table", population or count, count, 100, layout, 0, torch.device("cpu"), assumed, **granted or {}
        )
        first, *later = (DEFENSES.load(stage) for stage in name.split("+"))
        self.defense = settings.build(first, options, "defense")
        self.chain = Chain([self.defense, *(stage() for stage in later)])
        self.chain.prepare(setup)
        self.model, self.number = torch.randn(width, generator=torch.Generator().manual_seed(99)), 0

    def round(self, updates, clients=None, sizes=None):
        updates = torch.as_tensor(np.asarray(updates), dtype=torch.float32)
        clients = torch.arange(len(updates)) if clients is None else torch.as_tensor(clients)
        sizes = torch.ones_like(clients) if sizes is None else torch.as_tensor(sizes)
        self.number += 1
        return Round(self.number, self.model, DenseUpdates(updates), clients, sizes)

    def __call__(self, updates, clients=None, sizes=None):
        verdict = self.chain.aggregate(self.round(updates, clients, sizes))
        self.step, self.model = (verdict.model - self.model).double().numpy(), verdict.model
        return verdict


@pytest.fixture(scope="session")
def quick_settings():
    """By name, the settings that let a defense show all that it does within three cheap rounds."""
    return {
        "crowdguard": {"validators": 2},
        "deepsight": {"noise_inputs": 20, "draws": 1},
        "fedtge": {"steps": 2},
        "fldetector": {"window": 1, "warm_up": 2},
        "flshield": {"validators": 3},
        "rigbd": {"steps": 2, "draws": 1},
        "g2uard": {"pretrain_epochs": 3, "cluster_epochs": 3},
    }


@pytest.fixture(scope="session")
def serve():
    return Server


@pytest.fixture(scope="session")
def scattered():
    """Updates of unequal length about a common direction, as float64 values that float32 holds exactly."""

    def draw(count, width, seed=0):
        rng = np.random.default_rng(seed)
        updates = (rng.normal(size=width) + rng.normal(size=(count, width))) * rng.uniform(0.05, 0.2, (count, 1))
        return updates.astype(np.float32).astype(np.float64)

    return draw


@pytest.fixture(scope="session")
def byzfl():
    return byzfl_aggregators.load()
