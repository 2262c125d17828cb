"""Updates that are simply a matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.updates.base import Updates


@dataclass(frozen=True, eq=False)
class DenseUpdates(Updates):
    matrix: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    def rows(self, positions: Tensor) -> Tensor:
        return self.matrix[positions]

    def columns(self, start: int, stop: int) -> Tensor:
        return self.matrix[:, start:stop]

    def select(self, positions: Tensor) -> Updates:
        return DenseUpdates(self.matrix[positions])

    def scaled(self, factors: Tensor) -> Updates:
        return DenseUpdates(self.matrix * factors.float()[:, None])

    def replaced(self, positions: Tensor, rows: Tensor) -> Updates:
        return DenseUpdates(self.matrix.index_copy(0, positions, rows.float()))
