"""One vector per client, compared through inner products in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.defenses.parts.numerics import ROUNDING, ratio
from fedtd_fast.updates import DenseUpdates, Updates

ALL = slice(None)


@dataclass(frozen=True)
class Vectors:
    """Vector k is `origin` + row k of `updates`; the sums are never formed. A zero vector has cosine 0 to any other.

    The pairwise methods compare a run of `rows` with all K. Loop over `blocks()`, or call `matrix(method)` after
    `limits.require_pairwise`.
    """

    updates: Updates
    origin: Tensor | None = None

    @classmethod
    def of(cls, matrix: Tensor) -> "Vectors":
        return cls(DenseUpdates(matrix.float().contiguous()))

    def __len__(self) -> int:
        return len(self.updates)

    def blocks(self) -> Iterator[slice]:
        return memory.blocks(len(self), 8 * len(self))

    def matrix(self, pairwise: Callable[[slice], Tensor]) -> Tensor:
        """The whole K x K result of a pairwise method, with no second copy."""
        whole = torch.empty(len(self), len(self), dtype=torch.float64, device=self.updates.device)
        for rows in self.blocks():
            whole[rows] = pairwise(rows)
        return whole

    @cached_property
    def lengths(self) -> Tensor:
        if self.origin is None:
            return self._squares.sqrt()
        origin_square = DenseUpdates(self.origin[None]).norms().square()
        return (origin_square + 2 * self.updates.dot(self.origin) + self._squares).clamp(min=0).sqrt()

    def cosines_to(self, vector: Tensor) -> Tensor:
        """Each vector's cosine to one other."""
        other = DenseUpdates(vector[None])
        products = self.updates.dot(vector) + (0 if self.origin is None else other.dot(self.origin))
        return ratio(products, self.lengths * other.norms()).clamp(-1, 1)

    def squared_distances(self, rows: slice = ALL) -> Tensor:
        sums = self._squares[rows, None] + self._squares
        squares = torch.sub(sums, self.updates.gram(rows), alpha=2)
        squares.diagonal(rows.start or 0).zero_()
        return squares.masked_fill_(squares <= sums.mul_(ROUNDING), 0)

    def cosine_distances(self, rows: slice = ALL) -> Tensor:
        """1 − cos, as (‖x − y‖² − (‖x‖ − ‖y‖)²)/(2‖x‖‖y‖): models are so nearly parallel that cos itself loses it."""
        own, products = self.lengths[rows, None], self.lengths[rows, None] * self.lengths
        squares = self.squared_distances(rows)
        across = squares - (own - self.lengths).square_()
        across.masked_fill_(across <= squares.mul_(ROUNDING), 0)
        distances = across.div_(products).div_(2).masked_fill_(products == 0, 1).clamp_(max=2)
        distances.diagonal(rows.start or 0).zero_()
        return distances

    def cosines(self, rows: slice = ALL) -> Tensor:
        return 1 - self.cosine_distances(rows)

    def peer_cosines(self, rows: slice = ALL) -> Tensor:
        """Cosines, with 0 for a client and itself."""
        cosines = self.cosines(rows)
        cosines.diagonal(rows.start or 0).zero_()
        return cosines

    @cached_property
    def _squares(self) -> Tensor:
        return self.updates.norms().square()
