"""Distributed backdoor attack (Xie et al., ICLR 2020): each attacker stamps one piece, and tests use them all."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast.attacks.badnets import BadNets
from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.samples import SampleBatch
from fedtd_fast.errors import InputError

CIFAR_WIDTH = 32


@dataclass
class Dba(BadNets):
    """Attacker number k takes piece k modulo their count.

    The `study` cuts the square into four blocks, and on tables lets every attacker set all columns. The `original`
    has four bars one pixel high, and pairs of columns.
    """

    variant: Literal["study", "original"] = "study"
    """`study` cuts the square into four blocks, and on tables every attacker sets all columns. `original` has the
    paper's four bars, or a pair of columns each."""

    pieces: Tensor = field(init=False, repr=False)

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        if self.mask.dim() == 1:
            self.pieces = self.mask[None] if self.variant == "study" else self._pairs()
            return
        self.pieces = self.mask.new_zeros(4, *self.mask.shape)
        shifted = self.pieces[..., self.offset :, self.offset :]
        for piece, (rows, columns) in zip(shifted, self._blocks(), strict=True):
            if rows.start >= rows.stop or rows.stop > piece.shape[1] or columns.stop > piece.shape[2]:
                raise InputError("the four pieces of the trigger do not fit: check attack.size and attack.offset.")
            piece[:, rows, columns] = True
        self.mask = self.pieces.any(0)
        self.state["pattern"] = self.mask * self.value

    def bait(self, batch: SampleBatch) -> Tensor:
        ranks = torch.searchsorted(self.setup.attackers, batch.clients)
        return self.state["pattern"].where(self.pieces[ranks % len(self.pieces), None], batch.inputs)

    def _blocks(self) -> list[tuple[slice, slice]]:
        if self.variant == "study":
            rows = columns = (slice(0, self.size // 2), slice(self.size // 2, self.size))
        elif self.mask.shape[2] >= CIFAR_WIDTH:
            rows, columns = (slice(0, 1), slice(4, 5)), (slice(0, 6), slice(9, 15))
        else:
            rows, columns = (slice(0, 1), slice(3, 4)), (slice(0, 4), slice(6, 10))
        return [(row, column) for row in rows for column in columns]

    def _pairs(self) -> Tensor:
        pieces = self.mask.new_zeros(-(-len(self.columns) // 2), len(self.mask))
        for place, name in enumerate(self.columns):
            pieces[place // 2, self.setup.clients.columns.index(name)] = True
        return pieces
