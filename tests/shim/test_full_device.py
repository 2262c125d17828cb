"""The trainer on the shim with as many resident blocks as an H100 has, against the CPU's kernel."""

import ctypes

import pytest
import torch

from fedtd_fast.engine.trial import random_clients
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import _extension
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import Schedule
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.trainer import Training

pytestmark = pytest.mark.skipif("shim" not in _extension.TARGETS, reason="built without the shim")
PROCESSORS = 198  # of two blocks each: an H100 has 132 of three


@pytest.fixture
def full_device():
    set_processors = ctypes.CDLL(_extension._native.__file__).shim_set_processors
    before = set_processors(PROCESSORS)
    yield
    set_processors(before)


@pytest.mark.parametrize("sizes", [[3400, 2000, 1000, 9], [1, 2, 3, 2] * 500 + [200]], ids=["few large", "many small"])
def test_every_client_is_trained_as_on_the_cpu(full_device, sizes):
    network, clients = Network("gcn", 23, 16, 5, dropout=0.5), random_clients(sizes)
    module, ids = GraphNet(network, torch.Generator().manual_seed(0)), torch.arange(len(sizes))
    model = Layout.of(module, network.classes).flatten(module)[None]

    def updates():
        # Against a decay of its own size, the sign that Adam's first step takes tells a gradient's magnitude too.
        training = Training(0, 1, Schedule(1, "adam", weight_decay=0.1))
        return NativeTrainer(network).train(clients, ids, model, training)[0].rows(ids)

    expected = updates()
    with _extension.use_cpu_target("shim"):
        torch.testing.assert_close(updates(), expected, atol=1e-4, rtol=0)
