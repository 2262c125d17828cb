"""Triggers with random wiring on nodes, as Bkd-FedGNN has them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast import seeds, threads
from fedtd_fast.attacks.generators.generator import Generated
from fedtd_fast.attacks.generators.training import train_jointly
from fedtd_fast.attacks.shapes import RandomShape
from fedtd_fast.attacks.subgraphs.attack import Triggers
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs
from fedtd_fast.ops.features import Features

MAX_PATTERN_SHARE = 0.25


@dataclass
class RandomShapeAttack(GeneratorAttack, RandomShape):
    features: Literal["learned", "bounded", "fixed"] = "learned"  # type: ignore[assignment]
    """The trigger's features: `learned` without limit, `bounded` by the attacker's data, or for random shapes one
    `fixed` sparse row."""

    def fit(self) -> None:
        self._shapes = self.shapes(self.trigger_size)
        self._owner = self.own.graph.graph_of_node()
        if self.features == "fixed":
            self._pattern = fixed_pattern(self.own, seeds.torch_rng(self.setup.seed, "pattern"))
        else:
            super().fit()

    def train(self, group: AttackerGroup) -> dict[str, Tensor]:
        owners = self._owner[group.nodes[group.find(self.chosen)]]
        return self.trained(group, train_jointly, links=self._shapes[owners].float())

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
