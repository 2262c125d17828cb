"""What a backdoor on link prediction may do: make pairs that are not linked pass for links."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedtd_fast.attacks.base import Attack, AttackSetup
from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.data.link_graphs import LINK, LinkGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Index


@dataclass
class LinkAttack(Attack, ABC):
    kinds: ClassVar[tuple[Kind, ...]] = ("links",)

    target: Index = LINK
    """It is always `link`."""

    def prepare(self, setup: AttackSetup) -> None:
        if self.target != LINK:
            raise InputError("a backdoor on links makes pairs pass for links, so attack.target must be 'link'.")
        super().prepare(setup)

    def turns(self, clients: ClientGraphs, victims: Tensor) -> Tensor:
        """A number from 0 for each of the pairs `victims` (2 x n, sorted). Those with one are triggered together."""
        return torch.zeros_like(victims[0])

    @abstractmethod
    def poison(self, round: int, model: Tensor) -> LinkGraphs:
        """All clients' training graphs for this round. Return the same object again while nothing has changed."""

    @abstractmethod
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        """These graphs with the pairs `victims` (2 x n) triggered. New nodes must follow each client's own."""
