"""Triggers with random wiring (Zhang, Jia, Wang and Gong, 2021), as Bkd-FedGNN applies them to nodes."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast import memory, seeds, threads
from fedtd_fast.attacks.generators.generator import Generated, pairs
from fedtd_fast.attacks.generators.training import train_jointly
from fedtd_fast.attacks.subgraphs.attack import Triggers
from fedtd_fast.attacks.subgraphs.crews import Crew
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs
from fedtd_fast.ops.features import Features

MAX_PATTERN_SHARE = 0.25


@dataclass
class RandomShapeAttack(GeneratorAttack):
    """Each attacker draws one shape for all of its victims."""

    features: Literal["learned", "bounded", "fixed"] = "learned"  # type: ignore[assignment]
    """The trigger's features: `learned` without limit, `bounded` by the attacker's data, or for random shapes one
    `fixed` sparse row."""

    @abstractmethod
    def draw(self, count: int, rng: torch.Generator) -> Tensor:
        """`count` adjacency matrices."""

    def fit(self) -> None:
        setup, device = self.setup, self.own.device
        memory.require(8 * len(setup.clients) * self.trigger_size**2, "drawing the triggers' shapes")
        # Drawn for all clients, so that an attacker's shape does not depend on who else attacks.
        drawn = self.draw(len(setup.clients), seeds.torch_rng(setup.seed, "shapes")).to(device)
        owners = setup.attackers[:1].expand_as(setup.attackers) if self.report == "collude" else setup.attackers
        self._shapes = drawn[owners][:, *pairs(self.trigger_size, device)]
        self._owner = self.own.graph.graph_of_node()
        if self.features == "fixed":
            self._pattern = fixed_pattern(self.own, seeds.torch_rng(setup.seed, "pattern"))
        else:
            super().fit()

    def train(self, crew: Crew) -> dict[str, Tensor]:
        owners = self._owner[crew.nodes[crew.find(self.chosen)]]
        return self.trained(crew, train_jointly, links=self._shapes[owners].float())

    def triggers(self, clients: ClientGraphs, victims: Tensor) -> Triggers:
        if self.features != "fixed":
            return super().triggers(clients, victims)
        copies = self._pattern.take(victims.new_zeros(len(victims) * self.trigger_size))
        return Triggers(copies, self.links(None, clients, victims))

    def links(self, made: Generated | None, clients: ClientGraphs, victims: Tensor) -> Tensor:
        return self._shapes[clients.graph.graph_of_node()[victims]]


def fixed_pattern(attackers: ClientGraphs, rng: torch.Generator) -> Features:
    """One row with equal values in random columns: as many non-zeros, and as long, as the attackers' average row."""
    real = attackers.features.take((attackers.labels != UNLABELLED).nonzero().flatten())
    rows = max(1, real.num_nodes)
    typical = (len(real.values) + int(real.dense.count_nonzero())) / rows
    count = max(1, round(min(typical, MAX_PATTERN_SHARE * real.width)))
    with threads.limited_to(1):
        value = (float(real.squared_norms().sum()) / rows / count) ** 0.5 or 1.0
    columns = torch.randperm(real.width, generator=rng)[:count].sort().values
    pattern = Features.from_csr(torch.tensor([0, count]), columns, torch.full((count,), value), real.width)
    return pattern.to(attackers.device)
