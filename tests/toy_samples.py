"""Small image and table federations that need no files."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Samples, SampleSource, Split
from fedtd_fast.engine.federation import Federation

CLASSES = 6
COLUMNS = tuple("abcdefgh")
TABLE_TRIGGER = {"attack.columns": "g,h", "attack.values": "9,-9"}


@dataclass
class Images(SampleSource):
    """Class c is a bright band at rows 2c + 4 and 2c + 5 of a noisy 16 x 16 image. Edge cases have a bright column."""

    count: int = 240
    augment: bool = False

    def read(self, config):
        rng = np.random.default_rng(0)

        def draw(count, column=False):
            labels, images = np.arange(count) % CLASSES * (not column), rng.integers(0, 60, (count, 1, 16, 16))
            images += 180 * (np.arange(16) // 2 - 2 == labels[:, None])[:, None, :, None]
            images[..., 10:14] = 255 if column else images[..., 10:14]
            return Split(images.astype(np.uint8), labels, rng.integers(12, size=count))

        rare = draw(20, column=True).inputs, draw(10, column=True).inputs
        return Samples(draw(self.count), draw(60), CLASSES, (0.2,), (0.4,), edge_cases=lambda: rare)


@dataclass
class Table(SampleSource):
    """Column c is large in class c. The last two columns are noise."""

    kind = "table"

    count: int = 480

    def read(self, config):
        rng = np.random.default_rng(0)

        def draw(count):
            labels = np.arange(count) % CLASSES
            rows = rng.normal(size=(count, len(COLUMNS))) + 6 * np.eye(len(COLUMNS))[labels]
            return Split(rows.astype(np.float32), labels, rng.integers(12, size=count))

        return Samples(draw(self.count), draw(120), CLASSES, (0.0,) * 8, (2.0,) * 8, COLUMNS)


def toy(source=Images, settings=None, **options):
    """A federation under FedAvg with no attack, unless the options say otherwise."""
    usual = {"model": "mlp", "attack": "none", "defense": "fedavg", "clients": 6, "local_epochs": 1, "rounds": 2}
    config = Config.from_options(usual | {"device": "cpu", "threads": 1, "eval_every": 0, "set": settings} | options)
    with mock.patch("fedtd_fast.importers.federate.reader_of", return_value=source):
        return Federation(config)


def played(federation):
    while not federation.finished:
        federation.step()
    return federation


def updates_of(federation, ids, round=1):
    """The update matrix of these clients from the present model."""
    updates = federation.clients.train(round, federation.model, torch.as_tensor(ids)).updates
    return updates.columns(0, updates.shape[1])
