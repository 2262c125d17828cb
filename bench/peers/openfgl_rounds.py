"""OpenFGL's own trainer, clients and server, on our clients' graphs and from our first model."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch_geometric.data import Data

from fedtd_fast.data.client_graphs import ClientGraphs, Role

State = dict[str, Tensor]


def train(clients: ClientGraphs, state: State, rounds: int, tick: Callable[[Callable[[], State]], None]) -> None:
    """Calls `tick` before the first round and after each. Its clients keep Adam's moments, as `adam-kept` does."""
    with mock.patch("sys.argv", ["openfgl"]):  # It parses the command line when it is imported.
        from openfgl.config import args
        from openfgl.flcore.trainer import FGLTrainer
        from openfgl.task.node_cls import NodeClsTask

    classes, hidden = state["conv2.lin.weight"].shape
    vars(args).update(num_clients=len(clients), num_rounds=rounds, hid_dim=hidden, num_epochs=5, use_cuda=False)
    vars(args).update(dataset=["Cora"], fl_algorithm="fedavg", model=["gcn"], metrics=["accuracy"])
    graphs = [clients.select(number) for number in torch.arange(len(clients)).split(1)]

    def take_our_split(task: NodeClsTask) -> None:
        task.processed_data = {"data": task.data, "train_mask": task.data.train_mask}

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("openfgl.flcore.trainer.FGLDataset") as dataset,
        mock.patch.object(NodeClsTask, "load_train_val_test_split", take_our_split),
        mock.patch.object(NodeClsTask, "num_samples", 1),  # The plain mean.
        contextlib.redirect_stdout(io.StringIO()),
    ):
        local = [_data(graph, classes) for graph in graphs]
        dataset.return_value = SimpleNamespace(local_data=local, global_data=local[0], processed_dir=folder)
        trainer = FGLTrainer(args)
        layers = trainer.server.task.model.layers
        shared = {f"conv{int(name[0]) + 1}{name[1:]}": value for name, value in layers.state_dict().items()}
        for name, value in shared.items():
            value.copy_(state[name])
        trainer.evaluate = lambda: tick(lambda: shared)
        trainer.evaluate()
        trainer.train()


def _data(graph: ClientGraphs, classes: int) -> Data:
    x, edge_index = graph.features.to_dense(), graph.graph.edge_index().long()
    return Data(x, edge_index, y=graph.labels.long(), train_mask=graph.has_role(Role.TRAIN), num_global_classes=classes)
