"""The arithmetic of updates that are in memory, by the native kernels."""

from abc import abstractmethod

import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops import similarity
from fedtd_fast.ops.update_matrix import UpdateMatrix
from fedtd_fast.updates.base import Updates


class NativeUpdates(Updates):
    @property
    @abstractmethod
    def stored(self) -> UpdateMatrix: ...

    def take_columns(self, indices: Tensor) -> Tensor:
        return self.stored.take_columns(indices)

    def dot(self, vector: Tensor) -> Tensor:
        if vector.shape != (self.shape[1],):
            raise InputError(f"dot needs a vector of {self.shape[1]} values, not shape {list(vector.shape)}")
        narrow = vector.float().contiguous()
        dots = self.stored.dot(narrow)
        return dots + self.stored.dot((vector - narrow).float()) if vector.dtype == torch.float64 else dots

    def norms(self) -> Tensor:
        return self.stored.squared_norms().sqrt()

    def gram(self, rows: slice = slice(None)) -> Tensor:
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise InputError(f"gram needs a run of consecutive rows, not a step of {step}")
        return similarity.gram(self.stored, slice(start, max(start, stop)))

    def trimmed_mean(self, trim: int) -> Tensor:
        if not 0 <= 2 * trim < len(self):
            raise InputError(f"cannot trim {trim} values from each end of {len(self)}")
        return self._column_statistic("trimmed_mean", trim)

    def sign_votes(self) -> Tensor:
        return self._column_statistic("sign_votes")

    def _weighted_sums(self, weights: Tensor) -> Tensor:
        return self.stored.weighted_sums(weights)

    def _column_statistic(self, kernel: str, *arguments: int) -> Tensor:
        if not (self.stored.head and self.stored.on_cuda):
            return self.stored.column_statistic(kernel, *arguments)
        return torch.cat(
            [UpdateMatrix(block).column_statistic(kernel, *arguments) for _, block in self.column_blocks()]
        )
