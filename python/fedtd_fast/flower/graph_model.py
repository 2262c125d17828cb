"""The user's graph module, run by the simulator's own torch trainer."""

import torch
from torch import Tensor, nn

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.own_graph_net import OwnGraphNet
from fedtd_fast.models.trials import without_trace
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.trainer import Training


class GraphModel:
    """Works on `module` in place, and on one client's graph at a time."""

    def __init__(self, module: nn.Module, features: int, classes: int) -> None:
        self.net = OwnGraphNet(module, features, classes)
        self.layout = Layout.of(self.net, classes)
        self.trainer = TorchTrainer(self.net, self.layout)

    @property
    def hidden_units(self) -> int:
        with torch.no_grad(), without_trace(self.net):
            return self.net.eval().logits_and_hidden(*self.net.trial_graph())[1].shape[1]

    def train(self, client: ClientGraphs, number: int, training: Training) -> None:
        only, numbers = torch.tensor([[0], [number]], device=client.device)
        self.trainer.train(client, only, self.layout.flatten(self.net)[None], training, numbers)

    @torch.no_grad()
    def run(self, client: ClientGraphs) -> tuple[Tensor, Tensor]:
        """The logits and hidden units, without dropout."""
        return self.net.eval().run(client.features, client.graph.edge_index())
