"""The user's graph module, run by the simulator's own torch trainer."""

import torch
from torch import Tensor, nn

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Defense, Local, Reports
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.own_graph_net import OwnGraphNet
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.trainer import Lesson


class GraphModel:
    """Works on `module` in place, and on one client's graph at a time."""

    def __init__(self, module: nn.Module, features: int, classes: int) -> None:
        self.net = OwnGraphNet(module, features, classes)
        self._layout = Layout.of(self.net, classes)

    def train(self, client: ClientGraphs, number: int, lesson: Lesson) -> None:
        only, numbers = torch.tensor([[0], [number]], device=client.device)
        TorchTrainer(self.net, self._layout).train(client, only, self._layout.flatten(self.net)[None], lesson, numbers)

    @torch.no_grad()
    def run(self, client: ClientGraphs) -> tuple[Tensor, Tensor]:
        """The logits and hidden units, without dropout."""
        return self.net.eval().run(client.features, client.graph.edge_index())

    def report(self, defense: Defense, client: ClientGraphs, round: int) -> Reports:
        """Without the axis of clients."""
        logits = self.run(defense.training_graphs(client))[0]
        local = Local(round, client, torch.tensor([0], device=client.device), logits)
        return {name: rows[0] for name, rows in defense.report(local).items()}
