"""A whole FedAvg round on tables and images, against a plain loop with a DataLoader per client."""

import copy
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Samples, SampleSource, Split
from fedtd_fast.defenses.base import Defense
from fedtd_fast.engine.federation import Federation


def random_source(shape, classes, count):
    """Random data of a real set's shape, in which the class is the largest of the first few values."""

    @dataclass
    class Source(SampleSource):
        kind = "image" if len(shape) == 3 else "table"

        def read(self, config):
            values = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
            labels = values.reshape(count, -1)[:, :classes].argmax(1) // 2
            split = Split(values if len(shape) == 3 else values.astype(np.float32) / 255, labels)
            return Samples(split, split.take(np.arange(10)), classes, (0.4,) * shape[0], (0.3,) * shape[0])

    return Source


def plain_mlp():
    hidden = [(nn.Linear(*pair), nn.Dropout(0.5), nn.ReLU()) for pair in ((91, 46), (46, 23))]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(23, 9))


def plain_cnn():
    convs = [(nn.Conv2d(*pair, 5), nn.ReLU(), nn.MaxPool2d(2)) for pair in ((1, 20), (20, 50))]
    return nn.Sequential(*convs[0], *convs[1], nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))


def plain_round(module, state, loaders, epochs):
    """One module is reused and the loaders are built beforehand, which favours this loop."""
    total = {name: torch.zeros_like(value) for name, value in state.items()}
    for loader in loaders:
        module.load_state_dict(state)
        optimiser = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
        for _ in range(epochs):
            for inputs, labels in loader:
                optimiser.zero_grad()
                nn.functional.cross_entropy(module(inputs), labels).backward()
                optimiser.step()
        for name, value in module.state_dict().items():
            total[name] += value
    return torch.cat([value.flatten() for value in total.values()]) / len(loaders)


@pytest.mark.parametrize(
    ("model", "clients", "each", "epochs", "goal"),
    [("mlp", 1000, 10, 3, 10), ("mlp", 1000, 100, 3, 10), ("cnn", 5, 600, 1, 4.5)],
    ids=["mlp-1000-clients-of-10", "mlp-1000-clients-of-100", "cnn-5-clients-of-600"],
)
def test_round(race, model, clients, each, epochs, goal):
    module, shape, classes = (plain_mlp(), (91,), 9) if model == "mlp" else (plain_cnn(), (1, 28, 28), 10)
    config = Config(model=model, clients=clients, local_epochs=epochs, attack="none", defense="fedavg")
    config.device, config.threads, config.eval_every = "cpu", 1, 0
    with mock.patch(
        "fedtd_fast.importers.federate.reader_of", return_value=random_source(shape, classes, clients * each)
    ):
        federation = Federation(config)
    start, samples = federation.model, federation.task.clients
    nn.utils.vector_to_parameters(start.clone(), module.parameters())
    state = copy.deepcopy(module.state_dict())
    datasets = map(TensorDataset, samples.inputs.split(each), samples.labels.split(each))
    loaders = [DataLoader(dataset, batch_size=64, shuffle=True) for dataset in datasets]

    def ours():
        federation.model, federation.history = start, []
        federation.step()
        return federation.model

    def check(own, theirs):
        # The two draw different shuffles and dropout, so their mean updates agree only roughly.
        assert (own - theirs).norm() < 0.2 * (theirs - start).norm()

    race(ours, {"DataLoader loop": lambda: plain_round(module, state, loaders, epochs)}, check=check, goal=goal)


def test_round_with_a_local_loss(race):
    """A loss of the user's own on the MLP, for all clients at once and for one at a time."""

    class Unsure(Defense):
        def local_loss(self, step):
            return 0.1 * step.mean_by_client((step.logits.softmax(1) * step.logits.log_softmax(1)).sum(1))

    def round_of(engine):
        config = Config(clients=1000, local_epochs=3, attack="none", defense=Unsure, engine=engine, eval_every=0)
        config.device, config.threads = "cpu", 1
        with mock.patch("fedtd_fast.importers.federate.reader_of", return_value=random_source((91,), 9, 10_000)):
            federation = Federation(config)
        start = federation.model

        def play():
            federation.model, federation.history = start, []
            federation.step()
            return federation.model

        return play

    race(round_of("batched"), {"loop": round_of("torch")}, check=torch.testing.assert_close, goal=10)
