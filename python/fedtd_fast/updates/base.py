"""The interface through which attacks and defenses see a round's updates."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.errors import InputError


class Updates(ABC):
    """Behaves as the K x P float32 matrix whose row k is client k's model minus the one it was sent.

    It need not be stored as one. Inner products come back as float64. No method changes the updates, and no
    result depends on the thread count.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def rows(self, positions: Tensor) -> Tensor:
        """The chosen rows, dense."""

    @abstractmethod
    def columns(self, start: int, stop: int) -> Tensor:
        """The columns from `start` up to `stop`, dense. It may be a view: do not write to it."""

    @abstractmethod
    def select(self, positions: Tensor) -> "Updates":
        """The chosen rows, in that order."""

    @abstractmethod
    def scaled(self, factors: Tensor) -> "Updates":
        """Row k times `factors[k]`."""

    @abstractmethod
    def replaced(self, positions: Tensor, rows: Tensor) -> "Updates":
        """With the chosen rows replaced by the dense `rows`."""

    @abstractmethod
    def run(self, rows: slice) -> "Updates":
        """A run of consecutive rows, in memory."""

    @abstractmethod
    def take_columns(self, indices: Tensor) -> Tensor:
        """The columns `indices`, dense."""

    @abstractmethod
    def dot(self, vector: Tensor) -> Tensor:
        """Each row's inner product with `vector`."""

    @abstractmethod
    def norms(self) -> Tensor:
        """Each row's Euclidean length: finite exactly when the row is."""

    @abstractmethod
    def gram(self, rows: slice = slice(None)) -> Tensor:
        """The inner products of a run of rows with all rows. Ask for `memory.blocks(K, 8 * K)` to stay in budget.

        Each is right to about 10⁻⁷ of the product of the two norms.
        """

    @abstractmethod
    def trimmed_mean(self, trim: int) -> Tensor:
        """Each column's mean without its `trim` lowest and `trim` highest values. (K - 1) // 2 gives the median."""

    @abstractmethod
    def sign_votes(self) -> Tensor:
        """Each column's sum of signs, as float32."""

    @abstractmethod
    def _weighted_sums(self, weights: Tensor) -> Tensor:
        """float64 M x P, from M x K weights."""

    def __len__(self) -> int:
        return self.shape[0]

    def interleaved(self, positions: Tensor, rows: Tensor) -> "Updates":
        """With the dense `rows` added, so that they come to lie at the ascending `positions`."""
        is_old = torch.ones(len(self) + len(rows), dtype=torch.bool, device=self.device).index_fill_(
            0, positions, False
        )
        return self.select((is_old.cumsum(0) - 1).clamp(min=0)).replaced(positions, rows)

    def row_bytes(self) -> Tensor:
        """What each row takes in memory, on the host."""
        return torch.full((len(self),), 4 * self.shape[1])

    def row_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """All rows, dense, in blocks that fit the memory budget. They may be views: do not write to them."""
        for block in memory.blocks(len(self), 4 * self.shape[1]):
            yield block, self.run(block).columns(0, self.shape[1])

    def column_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """All columns, dense, in blocks that fit the memory budget."""
        for block in memory.blocks(self.shape[1], 4 * len(self)):
            yield block, self.columns(block.start, block.stop)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σ_k weights[k]·row k, as float32. Weights of shape M x K give M sums. A row of weight 0 is not read."""
        if weights.dim() not in (1, 2) or weights.shape[-1] != len(self):
            raise InputError(f"{len(self)} updates need as many weights, not shape {list(weights.shape)}")
        sums = self._weighted_sums(torch.atleast_2d(weights)).float()
        return sums if weights.dim() == 2 else sums[0]
