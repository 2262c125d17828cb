"""Updates that are simply a matrix."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast.ops.update_matrix import UpdateMatrix
from fedtd_fast.updates.native import NativeUpdates


@dataclass(frozen=True, eq=False)
class DenseUpdates(NativeUpdates):
    matrix: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    @cached_property
    def stored(self) -> UpdateMatrix:
        return UpdateMatrix(self.matrix.float().contiguous())

    def run(self, rows: slice) -> "DenseUpdates":
        return DenseUpdates(self.matrix[rows])

    def rows(self, positions: Tensor) -> Tensor:
        return self.matrix[positions]

    def columns(self, start: int, stop: int) -> Tensor:
        return self.matrix[:, start:stop]

    def select(self, positions: Tensor) -> "DenseUpdates":
        return DenseUpdates(self.matrix[positions])

    def scaled(self, factors: Tensor) -> "DenseUpdates":
        return DenseUpdates(self.matrix * factors.float()[:, None])

    def interleaved(self, positions: Tensor, rows: Tensor) -> "DenseUpdates":
        matrix = self.matrix.new_empty(len(self) + len(rows), self.shape[1])
        is_old = torch.ones_like(matrix[:, 0], dtype=torch.bool).index_fill_(0, positions, False)
        matrix[is_old], matrix[positions] = self.matrix, rows
        return DenseUpdates(matrix)

    def replaced(self, positions: Tensor, rows: Tensor) -> "DenseUpdates":
        return DenseUpdates(self.matrix.index_copy(0, positions, rows.float()))
