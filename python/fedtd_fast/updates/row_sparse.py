"""The fused trainer's updates, in which each client stores only the rows of W₁ that its features touch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.ops import ragged
from fedtd_fast.updates.base import Updates


@dataclass(frozen=True, eq=False)
class RowSparseUpdates(Updates):
    """Update k is [W₁ part, `tail[k]`], and its W₁ part is `shared_scale[k]`·`shared` plus the client's own rows.

    `shared` (F x D) is what weight decay alone does to W₁. Client k's own rows are `values[ptr[k]:ptr[k + 1]]` (each D
    long), to be added at the ascending `row_ids`. `ptr` is int64, `row_ids` int32, and the rest float32.
    """

    shared: Tensor
    shared_scale: Tensor
    ptr: Tensor
    row_ids: Tensor
    values: Tensor
    tail: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tail), self.shared.numel() + self.tail.shape[1]

    @property
    def device(self) -> torch.device:
        return self.tail.device

    def rows(self, positions: Tensor) -> Tensor:
        return self.select(positions).columns(0, self.shape[1])

    def columns(self, start: int, stop: int) -> Tensor:
        size, width = self.shared.numel(), self.shared.shape[1]
        first, last = min(start, size) // width, -(-min(stop, size) // width)
        block = self.shared_scale[:, None, None] * self.shared[first:last]
        inside = (self.row_ids >= first) & (self.row_ids < last)
        block[ragged.owners(self.ptr)[inside], self.row_ids[inside] - first] += self.values[inside]
        head = block.flatten(1)[:, start - first * width : stop - first * width]
        return torch.cat([head, self.tail[:, max(0, start - size) : max(0, stop - size)]], 1)

    def select(self, positions: Tensor) -> Updates:
        own, ptr = ragged.gather(self.ptr, positions)
        return RowSparseUpdates(
            self.shared, self.shared_scale[positions], ptr, self.row_ids[own], self.values[own], self.tail[positions]
        )

    def scaled(self, factors: Tensor) -> Updates:
        factors = factors.float()
        values, tail = self.values * factors[ragged.owners(self.ptr), None], self.tail * factors[:, None]
        return RowSparseUpdates(self.shared, self.shared_scale * factors, self.ptr, self.row_ids, values, tail)

    def replaced(self, positions: Tensor, rows: Tensor) -> Updates:
        count, (features, width) = len(positions), self.shared.shape
        every_row = torch.arange(features, dtype=torch.int32, device=self.device)
        extended = RowSparseUpdates(
            self.shared,
            torch.cat([self.shared_scale, self.shared_scale.new_zeros(count)]),
            ragged.ptr_of(torch.cat([self.ptr.diff(), self.ptr.new_full((count,), features)])),
            torch.cat([self.row_ids, every_row.repeat(count)]),
            torch.cat([self.values, rows[:, : features * width].float().reshape(-1, width)]),
            torch.cat([self.tail, rows[:, features * width :].float()]),
        )
        order = torch.arange(len(self) + count, device=self.device)
        return extended.select(order[: len(self)].index_copy(0, positions, order[len(self) :]))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        if weights.dim() > 1:
            return super().weighted_sum(weights)
        weights = weights.float()
        head = self.shared * (weights * self.shared_scale).sum()
        head.index_add_(0, self.row_ids, self.values * weights[ragged.owners(self.ptr), None])
        return torch.cat([head.flatten(), weights @ self.tail])
