"""Targeted label flipping (Tolpegin et al., ESORICS 2020): attackers change labels, and no input.

There is no trigger, so attack success is the share of clean test data of the flipped classes that get the target label.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.base import Attack, AttackSetup, GraphAttack
from fedtd_fast.attacks.samples import SampleAttack, SampleBatch
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Index, Share


@dataclass(kw_only=True)
class _Flipping(Attack):
    """Each of an attacker's labels of the class `source`, or of any class, is flipped with chance `poison_rate`."""

    has_trigger = False

    source: Index | None = None
    """The number of the class whose labels are flipped. Unset, every class."""
    poison_rate: Share = 1.0
    """Each label's chance of being flipped."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        if self.source is not None and (self.source == self.target or self.source >= setup.classes):
            raise InputError(
                f"attack.source is {self.source}, but must be a class from 0 to {setup.classes - 1} other than "
                f"attack.target ({self.target})."
            )
        labels = setup.clients.labels
        luck = torch.rand(len(labels), generator=seeds.torch_rng(setup.seed, "flipped labels")).to(labels.device)
        self._lucky = luck < self.poison_rate

    def _of_source(self, labels: Tensor) -> Tensor:
        return labels != self.target if self.source is None else labels == self.source


@dataclass
class SampleLabelFlip(_Flipping, SampleAttack):
    def trigger(self, inputs: Tensor) -> Tensor:
        return inputs.clone()

    def victims(self, batch: SampleBatch) -> Tensor:
        rows = self.setup.clients.ptr[batch.clients, None] + batch.places
        return self._lucky[rows] & self._of_source(batch.labels)

    def test_cases(self, inputs: Tensor, labels: Tensor, *, validating: bool) -> tuple[Tensor, Tensor]:
        return inputs[scored := self._of_source(labels)], labels[scored]


@dataclass
class GraphLabelFlip(_Flipping, GraphAttack):
    """Validation labels are flipped too, or an attacker who uploads its best step would choose its cleanest."""

    kinds = ("graph", "whole-graph")

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        clients: ClientGraphs = setup.clients
        known = torch.isin(clients.owners(), setup.attackers) & clients.has_role(Role.TRAIN | Role.VALIDATION)
        flipped = known & self._lucky & self._of_source(clients.labels)
        self._poisoned = replace(clients, labels=clients.labels.masked_fill(flipped, self.target))

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        return self._poisoned

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        """Other classes lose the role by which the attack is scored."""
        unscored = clients.roles & (0xFF ^ Role.ATTACK_TEST)
        return replace(clients, roles=clients.roles.where(self._of_source(clients.labels), unscored))
