"""The interface through which attacks and defenses see a round's updates."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from fedtd_fast import memory


class Updates(ABC):
    """Behaves as the K x P float32 matrix whose row k is client k's model minus the one it was sent.

    It need not be stored as one. Inner products come back as float64. No method changes the updates.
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

    def __len__(self) -> int:
        return self.shape[0]

    def row_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """All rows, dense, in blocks that fit the memory budget."""
        for block in memory.blocks(len(self), 4 * self.shape[1]):
            yield block, self.rows(torch.arange(block.start, block.stop, device=self.device))

    def column_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """All columns, dense, in blocks that fit the memory budget."""
        for block in memory.blocks(self.shape[1], 4 * len(self)):
            yield block, self.columns(block.start, block.stop)

    def take_columns(self, indices: Tensor) -> Tensor:
        """The columns `indices`, dense."""
        return torch.cat([rows[:, indices] for _, rows in self.row_blocks()])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σ_k weights[k]·row k, as float32. Weights of shape M x K give M sums."""
        return torch.cat([weights.double() @ columns.double() for _, columns in self.column_blocks()], -1).float()

    def dot(self, vector: Tensor) -> Tensor:
        """Each row's inner product with `vector`."""
        return torch.cat([rows.double() @ vector.double() for _, rows in self.row_blocks()])

    def norms(self) -> Tensor:
        """Each row's Euclidean length: finite exactly when the row is."""
        return torch.cat([rows.double().norm(dim=1) for _, rows in self.row_blocks()])

    def gram(self, rows: slice = slice(None)) -> Tensor:
        """The inner products of a run of rows with all rows. Ask for `memory.blocks(K, 8 * K)` to stay in budget."""
        total = torch.zeros(len(range(len(self))[rows]), len(self), dtype=torch.float64, device=self.device)
        for _, columns in self.column_blocks():
            total += columns[rows].double() @ columns.double().T
        return total

    def trimmed_mean(self, trim: int) -> Tensor:
        """Each column's mean without its `trim` lowest and `trim` highest values. (K - 1) // 2 gives the median."""
        middle = slice(trim, len(self) - trim)
        return torch.cat([block.sort(0).values[middle].double().mean(0) for _, block in self.column_blocks()]).float()

    def sign_votes(self) -> Tensor:
        """Each column's sum of signs, as float32."""
        return torch.cat([block.sign().sum(0) for _, block in self.column_blocks()])
