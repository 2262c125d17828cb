"""One vector per client, compared through inner products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.defenses.parts.numerics import cache_blocks, ratio
from fedtd_fast.defenses.parts.pairwise import Pairwise, fits_in_memory
from fedtd_fast.ops.similarity import fits_whole
from fedtd_fast.updates import DenseUpdates, Updates
from fedtd_fast.updates.native import NativeUpdates

ALL = slice(None)
# Distances within the error of `Updates.gram`, or of the steps after it, count as 0: equal updates then tie exactly.
GRAM_ROUNDING = 1e-6
FLOAT64_ROUNDING = 2e-15


@dataclass(frozen=True)
class Vectors:
    """Vector k is `origin` + row k of `updates`; the sums are never formed. A zero vector has cosine 0 to any other.

    The pairwise methods compare a run of `rows` with all K, or with those from `first` on, where the run must lie. Loop
    over `blocks()`, call `pairwise(method)`, or call `matrix(method)` where K x K values fit in memory.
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

    def pairwise(self, method: Callable[[slice, int], Tensor]) -> Pairwise:
        """The same within any memory budget, for half the work."""
        if self.fits_whole:
            return Pairwise(len(self), self.updates.device, method(ALL, 0))
        return Pairwise(len(self), self.updates.device, method)

    @property
    def fits_whole(self) -> bool:
        """Whether one call for all rows is quicker than a call for each block, and within the budget."""
        return isinstance(self.updates, NativeUpdates) and fits_whole(self.updates.stored)

    def by_rows(self, method: Callable[[slice, int], Tensor]) -> Callable[[slice], Tensor]:
        """For reading each row once. Holding all of them halves the work, but is not worth a file."""
        return self.pairwise(method).rows if fits_in_memory(len(self)) else lambda rows: method(rows, 0)

    @cached_property
    def lengths(self) -> Tensor:
        return (self._norms.square() + 2 * self._shifts).clamp(min=0).sqrt()

    def cosines_to(self, vector: Tensor) -> Tensor:
        """Each vector's cosine to one other."""
        other = DenseUpdates(vector[None])
        products = self.updates.dot(vector) + (0 if self.origin is None else other.dot(self.origin))
        return ratio(products, self.lengths * other.norms()).clamp(-1, 1)

    def squared_distances(self, rows: slice = ALL, first: int = 0) -> Tensor:
        squares, own, others = self._gram(rows, first), self._norms[rows, None].square(), self._norms[first:].square()
        for run in _short_runs(squares):
            sums = own[run] + others
            part = torch.sub(sums, squares[run], alpha=2, out=squares[run])
            part.masked_fill_(part <= sums.mul_(GRAM_ROUNDING), 0)
        squares.diagonal((rows.start or 0) - first).zero_()
        return squares

    def cosine_distances(self, rows: slice = ALL, first: int = 0, gram: Tensor | None = None) -> Tensor:
        """1 − cos. Models are nearly parallel, but only their updates' small part of it is rounded as float32.

        `gram` is the updates' inner products for these rows, if they are at hand. It is overwritten.
        """
        distances = self._gram(rows, first) if gram is None else gram
        lengths, shifts, norms = (values[rows, None] for values in (self.lengths, self._shifts, self._norms))
        for run in _short_runs(distances):
            products = lengths[run] * self.lengths[first:]
            # In this order of operations, the result is exactly symmetric.
            gaps = torch.sub(products - (shifts[run] + self._shifts[first:]), distances[run], out=distances[run])
            noise = (norms[run] * self._norms[first:]).mul_(GRAM_ROUNDING).add_(products * FLOAT64_ROUNDING)
            gaps.masked_fill_(gaps <= noise, 0).div_(products).masked_fill_(products == 0, 1).clamp_(max=2)
        distances.diagonal((rows.start or 0) - first).zero_()
        return distances

    def cosines(self, rows: slice = ALL, first: int = 0) -> Tensor:
        return self.cosine_distances(rows, first).neg_().add_(1)

    def peer_cosines(self, rows: slice = ALL, first: int = 0) -> Tensor:
        """Cosines, with 0 for a client and itself."""
        cosines = self.cosines(rows, first)
        cosines.diagonal((rows.start or 0) - first).zero_()
        return cosines

    def _gram(self, rows: slice, first: int) -> Tensor:
        # Of spilled updates, the later ones together would not fit in memory.
        if not (first and isinstance(self.updates, NativeUpdates)):
            return self.updates.gram(rows)[:, first:]
        return self.updates.run(slice(first, None)).gram(slice(rows.start - first, rows.stop - first))

    @cached_property
    def _norms(self) -> Tensor:
        return self.updates.norms()

    @cached_property
    def _shifts(self) -> Tensor:
        """The s for which the inner product of vectors i and j is that of their updates plus s_i + s_j."""
        if self.origin is None:
            return torch.zeros_like(self._norms)
        return self.updates.dot(self.origin) + DenseUpdates(self.origin[None]).norms().square() / 2


def _short_runs(matrix: Tensor) -> Iterator[slice]:
    return cache_blocks(len(matrix), 32 * max(1, matrix.shape[1])) if matrix.is_cpu else iter([ALL])
