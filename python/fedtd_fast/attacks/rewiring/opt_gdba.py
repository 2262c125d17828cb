"""Opt-GDBA: Yang, Li, Jia, Hong and Wang, CCS 2024. It learns where a trigger goes, as well as what it is."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import threads
from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.generators.generator import linear_layer
from fedtd_fast.attacks.opt_gdba import REHEARSAL_STEPS
from fedtd_fast.attacks.rewiring.attack import Rewiring, TriggerNodes, edges_outside, lowest_nodes
from fedtd_fast.attacks.rewiring.generator import GeneratedRewiring, Victims, Weights, perceptron, perceptron_weights
from fedtd_fast.attacks.subgraphs.learned import Steps
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.graph_net import pooled


@dataclass
class RewiredOptGdba(GeneratedRewiring):
    """Takes `generator_steps` steps against the global model in every active round."""

    trigger_size: TriggerNodes | None = 4
    placement: Literal["random", "degree", "clustering"] = field(default="random", init=False)
    generator_steps: Steps = 1
    """The generator's steps in each round."""

    def fit(self) -> None:
        super().fit()
        self._net = self.setup.module.eval().requires_grad_(False)
        self._codes = self.identities() / len(self.setup.clients)
        self._victims = [Victims(self.own, self.chosen[picked], self.slots) for picked in self.training]
        self.state = {"round": torch.tensor(0)}
        for group in range(len(self.training)):
            weights, rng = self.initial_weights(group)
            for part, size in (("edges", self.slots), ("features", self.own.features.width)):
                weights |= perceptron_weights(f"rank by {part}", size, rng)
                weights[f"client {part}"] = linear_layer(1, size, rng=rng)
            self.state |= {f"weights/{group}/{name}": value.to(self.own.device) for name, value in weights.items()}

    def generators(self) -> list[Weights]:
        return [self._part("weights", group) for group in range(len(self.training))]

    def generate(self, victims: Victims, nodes: Tensor, owners: Tensor, weights: Weights) -> Rewiring:
        return self._generate(victims, _importance(victims, weights), owners, weights)

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        if round != int(self.state["round"]):
            self._retrain(model, self.generator_steps)
            self.state["round"] = torch.tensor(round)
        return self.poisoned()

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        if self.state["round"] > 0:
            return super().trigger(clients, victims, model)
        # An untrained generator would make any model look safe, so a copy first rehearses against this one.
        kept, self.state = self.state, {name: value.clone() for name, value in self.state.items()}
        self._retrain(model, REHEARSAL_STEPS)
        triggered, self.state = super().trigger(clients, victims, model), kept
        return triggered

    def _generate(self, victims: Victims, importance: Tensor, owners: Tensor, weights: Weights) -> Rewiring:
        members = torch.arange(len(owners), device=owners.device)
        nodes = lowest_nodes(victims.graphs, members, self.size, -importance.detach())
        topology = victims.adjacency(edges_outside(victims.graphs, nodes))[nodes]
        code = self._codes[owners, None, None]
        (edge_slope, edge_bias), (slope, bias) = weights["client edges"], weights["client features"]
        return victims.generated(
            nodes, topology * (code * edge_slope + edge_bias), victims.x[nodes] * (code * slope + bias), weights
        )

    @torch.enable_grad()
    @threads.limited_to(1)
    def _retrain(self, model: Tensor, steps: int) -> None:
        self.setup.layout.load(self._net, model)
        for group, (picked, victims) in enumerate(zip(self.training, self._victims, strict=True)):
            weights = {name: value.detach().requires_grad_() for name, value in self._part("weights", group).items()}
            moments, owners = self._part("moments", group), self.own.owners()[self.chosen[picked]]
            for _ in range(steps if len(picked) else 0):
                importance = _importance(victims, weights)
                decided = (importance > pooled(importance[:, None], victims.batch, "mean")[victims.batch, 0]).float()
                loss = victims.loss(self._net, self._generate(victims, importance, owners, weights), self.target)
                descend(loss + functional.mse_loss(importance, decided), weights, moments)
            self.state |= {f"moments/{group}/{name}": value for name, value in moments.items()}

    def _part(self, part: str, group: int) -> dict[str, Tensor]:
        prefix = f"{part}/{group}/"
        return {key.removeprefix(prefix): value for key, value in self.state.items() if key.startswith(prefix)}


def _importance(victims: Victims, weights: Weights) -> Tensor:
    by_edges = perceptron(victims.adjacency(victims.graphs.graph.edge_index()), weights, "rank by edges").sigmoid()
    return by_edges.mean(1) * perceptron(victims.x, weights, "rank by features").relu().mean(1)
