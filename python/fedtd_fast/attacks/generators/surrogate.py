"""The throwaway GCN that an attacker trains on its own graph, to stand in for the federation's model."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.graph_net import Gcn, GraphNet

WIDTH = 32
# That of `nn.LayerNorm`.
EPSILON = 1e-5


class NormedGcn(GraphNet):
    """FedTGE's, which has a LayerNorm on the inputs as well as on the hidden units."""

    def __init__(self, features: int, classes: int, rng: torch.Generator) -> None:
        super().__init__(Gcn(hidden=WIDTH, dropout=0, layer_norm=True).network(features, classes), rng)
        self.input_gain, self.input_shift = nn.Parameter(torch.ones(features)), nn.Parameter(torch.zeros(features))

    def project(self, real: ConstantFeatures, triggers: Tensor) -> Tensor:
        """LayerNorm(X)·W₁ for the real rows and then the triggers'. The real rows stay sparse."""
        weight, (mean, variance) = self.input_gain[:, None] * self.weight1, real.mean_and_variance
        of_real = (real.times(weight) - mean * weight.sum(0)) * (variance + EPSILON).rsqrt()
        of_triggers = functional.layer_norm(triggers, triggers.shape[1:], eps=EPSILON) @ weight
        return torch.cat([of_real, of_triggers]) + self.input_shift @ self.weight1


def surrogate_for(graph: ClientGraphs, classes: int, seed: int, *, norms: bool = False) -> GraphNet:
    features, rng = graph.features.width, seeds.torch_rng(seed, "throwaway")
    if norms:
        return NormedGcn(features, classes, rng).to(graph.device)
    return GraphNet(Gcn(hidden=WIDTH, dropout=0).network(features, classes), rng).to(graph.device)
