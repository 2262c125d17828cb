"""Opt-GDBA: Yang, Li, Jia, Hong and Wang, CCS 2024. It learns where a trigger goes, as well as what it is."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.generators.generator import linear_layer
from fedtd_fast.attacks.generators.perceptron import perceptron
from fedtd_fast.attacks.retraining import RetrainedOnGlobalModel
from fedtd_fast.attacks.rewiring.attack import Rewiring, TriggerNodes, edges_outside, lowest_nodes
from fedtd_fast.attacks.rewiring.generator import GeneratedRewiring, Victims, Weights, square_perceptron
from fedtd_fast.attacks.subgraphs.learned import Steps
from fedtd_fast.models.graph_net import pooled


@dataclass
class RewiredOptGdba(RetrainedOnGlobalModel, GeneratedRewiring):
    """Takes `generator_steps` steps against the global model in every active round."""

    trigger_size: TriggerNodes | None = 4
    placement: Literal["random", "degree", "clustering"] = field(default="random", init=False)
    generator_steps: Steps = 1
    """The generator's steps in each round."""

    def fit(self) -> None:
        super().fit()
        self._codes = self.identities() / len(self.setup.clients)
        self._victims = [Victims(self.own, self.chosen[picked], self.slots) for picked in self.training]
        generators = []
        for group in range(len(self.training)):
            weights, rng = self.initial_weights(group)
            for part, size in (("edges", self.slots), ("features", self.own.features.width)):
                weights |= square_perceptron(f"rank by {part}", size, rng)
                weights[f"client {part}"] = linear_layer(1, size, rng=rng)
            generators.append(weights)
        self.begin(generators, self.generator_steps)

    def generators(self) -> list[Weights]:
        return [self.weights_of(group) for group in range(len(self.training))]

    def generate(self, victims: Victims, nodes: Tensor, owners: Tensor, weights: Weights) -> Rewiring:
        return self._generate(victims, _importance(victims, weights), owners, weights)

    def _generate(self, victims: Victims, importance: Tensor, owners: Tensor, weights: Weights) -> Rewiring:
        members = torch.arange(len(owners), device=owners.device)
        nodes = lowest_nodes(victims.graphs, members, self.size, -importance.detach())
        topology = victims.adjacency(edges_outside(victims.graphs, nodes))[nodes]
        code = self._codes[owners, None, None]
        (edge_slope, edge_bias), (slope, bias) = weights["client edges"], weights["client features"]
        return victims.generated(
            nodes, topology * (code * edge_slope + edge_bias), victims.x[nodes] * (code * slope + bias), weights
        )

    def descend(self, group: int, weights: dict[str, Tensor], moments: dict[str, Tensor]) -> None:
        if not len(picked := self.training[group]):
            return
        victims, owners = self._victims[group], self.own.owners()[self.chosen[picked]]
        importance = _importance(victims, weights)
        decided = (importance > pooled(importance[:, None], victims.batch, "mean")[victims.batch, 0]).float()
        loss = victims.loss(self.setup.module, self._generate(victims, importance, owners, weights), self.target)
        descend(loss + functional.mse_loss(importance, decided), weights, moments)


def _importance(victims: Victims, weights: Weights) -> Tensor:
    by_edges = perceptron(victims.adjacency(victims.graphs.graph.edge_index()), weights, "rank by edges").sigmoid()
    return by_edges.mean(1) * perceptron(victims.x, weights, "rank by features").relu().mean(1)
