"""The fused trainer's updates, in which each client stores only the rows of W₁ that its features touch."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast.ops import ragged
from fedtd_fast.ops.update_matrix import Head, UpdateMatrix
from fedtd_fast.updates.native import NativeUpdates


@dataclass(frozen=True, eq=False)
class RowSparseUpdates(NativeUpdates):
    """Update k is [W₁ part, `tail[k]`], and its W₁ part is `shared_scale[k]`·`shared` plus the client's own rows.

    `shared` (F x D) is what weight decay alone does to W₁. Client k's own rows are `values[ptr[k]:ptr[k + 1]]` (each D
    long), to be added at the ascending `row_ids`. `ptr` is int64, `row_ids` int32, and the rest float32. `trusted` says
    that our own code made `ptr` and `row_ids`, so that they need no check.
    """

    shared: Tensor
    shared_scale: Tensor
    ptr: Tensor
    row_ids: Tensor
    values: Tensor
    tail: Tensor
    trusted: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tail), self.shared.numel() + self.tail.shape[1]

    @property
    def device(self) -> torch.device:
        return self.tail.device

    @cached_property
    def stored(self) -> UpdateMatrix:
        parts = self.shared, self.shared_scale, self.ptr, self.row_ids, self.values
        head = Head(*(part.contiguous() for part in parts)) if self.shared.numel() else None
        if head and not self.trusted:
            head.check()
        return UpdateMatrix(self.tail.contiguous(), head)

    def row_bytes(self) -> Tensor:
        return 4 * self.tail.shape[1] + 4 * (self.shared.shape[1] + 1) * self.ptr.diff().cpu()

    def rows(self, positions: Tensor) -> Tensor:
        return self.select(positions).columns(0, self.shape[1])

    def columns(self, start: int, stop: int) -> Tensor:
        start, stop, _ = slice(start, stop).indices(self.shape[1])
        return self.stored.columns(start, max(start, stop))

    def run(self, rows: slice) -> "RowSparseUpdates":
        start, stop, _ = rows.indices(len(self))
        ptr = self.ptr[start : stop + 1]
        own = slice(*ptr[[0, -1]].tolist())
        return self._of_clients(rows, ptr - own.start, self.row_ids[own], self.values[own])

    def select(self, positions: Tensor) -> "RowSparseUpdates":
        own, ptr = ragged.gather(self.ptr, positions)
        ids, values = self.row_ids.index_select(0, own), self.values.index_select(0, own)
        return self._of_clients(positions, ptr, ids, values)

    def _of_clients(self, clients: slice | Tensor, ptr: Tensor, ids: Tensor, values: Tensor) -> "RowSparseUpdates":
        scale, tail = self.shared_scale[clients], self.tail[clients]
        return RowSparseUpdates(self.shared, scale, ptr, ids, values, tail, self.trusted)

    def scaled(self, factors: Tensor) -> "RowSparseUpdates":
        factors = factors.float()
        values = self.values * factors[ragged.owners(self.ptr, len(self.values)), None]
        return replace(self, shared_scale=self.shared_scale * factors, values=values, tail=self.tail * factors[:, None])

    def replaced(self, positions: Tensor, rows: Tensor) -> "RowSparseUpdates":
        count, (features, width) = len(positions), self.shared.shape
        every_row = torch.arange(features, dtype=torch.int32, device=self.device)
        extended = RowSparseUpdates(
            self.shared,
            torch.cat([self.shared_scale, self.shared_scale.new_zeros(count)]),
            ragged.ptr_of(torch.cat([self.ptr.diff(), self.ptr.new_full((count,), features)])),
            torch.cat([self.row_ids, every_row.repeat(count)]),
            torch.cat([self.values, rows[:, : features * width].float().reshape(-1, width)]),
            torch.cat([self.tail, rows[:, features * width :].float()]),
            self.trusted,
        )
        order = torch.arange(len(self) + count, device=self.device)
        return extended.select(order[: len(self)].index_copy(0, positions, order[len(self) :]))

    def of_features(self, first: int, last: int) -> "RowSparseUpdates":
        """Only the columns of these rows of W₁."""
        inside = (self.row_ids >= first) & (self.row_ids < last)
        own, ptr = inside.nonzero()[:, 0], ragged.ptr_of(inside)[self.ptr]
        ids, values = self.row_ids[own] - first, self.values.index_select(0, own)
        return replace(self, shared=self.shared[first:last], ptr=ptr, row_ids=ids, values=values, tail=self.tail[:, :0])
