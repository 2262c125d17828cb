"""A K x P matrix as the kernels over updates read it, with one checked method for each. Users see `updates.Updates`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops._extension import call, runs_cuda_sources
from fedtd_fast.ops.arrays import empty


@dataclass(frozen=True, eq=False)
class Head:
    """The leading F·D columns: `shared_scale[k]`·`shared`, plus client k's `values` at its ascending `row_ids`."""

    shared: Tensor  # float32 [F, D]
    shared_scale: Tensor  # float32 [K]
    ptr: Tensor  # int64 [K + 1]
    row_ids: Tensor  # int32 [ptr[-1]]
    values: Tensor  # float32 [ptr[-1], D]

    def check(self) -> None:
        """The kernels trust these indices. On a GPU, checking them makes the host wait."""
        ptr, ids = self.ptr, self.row_ids
        if len(ptr) != len(self.shared_scale) + 1 or self.values.shape != (len(ids), self.shared.shape[1]):
            raise InputError("sparse updates: ptr, shared_scale, row_ids and values differ in size")
        if (ptr[0] != 0) | (ptr[-1] != len(ids)) | (ptr[1:] < ptr[:-1]).any():
            raise InputError(f"sparse updates: ptr must rise from 0 to {len(ids)}")
        if len(ids):
            in_order = ids.new_ones(len(ids) + 1, dtype=torch.int8)
            in_order[1:-1] = ids.diff().clamp_(0, 1)
            least, most = ids.aminmax()
            if (least < 0) | (most >= len(self.shared)) | (in_order.index_fill_(0, ptr, 1).min() == 0):
                raise InputError(
                    f"sparse updates: each client's row_ids must ascend within 0 to {len(self.shared) - 1}"
                )


@dataclass(frozen=True, eq=False)
class UpdateMatrix:
    """Row k is [the head's row k, `tail[k]`]. All tensors are contiguous. No result depends on the thread count."""

    tail: Tensor  # float32 [K, T]
    head: Head | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tail), (self.head.shared.numel() if self.head else 0) + self.tail.shape[1]

    @property
    def on_cuda(self) -> bool:
        """If so, the kernels that read whole columns take only a matrix with no head."""
        return runs_cuda_sources(self.tail.device)

    def run(self, kernel: str, *arguments: Any) -> None:
        features, width = self.head.shared.shape if self.head else (0, 1)
        head = vars(self.head) if self.head else dict.fromkeys(Head.__annotations__)
        sizes = {"clients": len(self.tail), "features": features, "width": width, "tail_width": self.tail.shape[1]}
        call(kernel, *arguments, tail=self.tail, **head, **sizes)

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """float64 [M, P] from weights [M, K]. A row of weight 0 is not read."""
        (count, width), device = self.shape, self.tail.device
        # On a GPU, a block sums about 1,024 columns for 256 clients at a time, and a few thousand blocks fill it.
        slices = max(1, min(-(-count // 256), 2**22 // max(1, len(weights) * width))) if self.on_cuda else 1
        out = empty(slices, len(weights), width, dtype=torch.float64, device=device)
        self.run("weighted_sum", len(weights), weights.to(device, torch.float64).contiguous(), out)
        return out.sum(0) if slices > 1 else out[0]

    def dot(self, vector: Tensor) -> Tensor:
        """float64 [K] from a float32 vector [P]."""
        dots, _ = self._products(vector)
        if not self.head:
            return dots
        shared = UpdateMatrix(self.head.shared.view(1, -1))
        return dots + self.head.shared_scale * shared.dot(vector[: shared.shape[1]])

    def squared_norms(self) -> Tensor:
        """float64 [K]."""
        with_shared, squares, of_shared = self.inner_parts
        if not self.head:
            return squares
        scale = self.head.shared_scale.double()
        return (squares + scale * (2 * with_shared + scale * of_shared)).abs()

    @cached_property
    def inner_parts(self) -> tuple[Tensor, Tensor, Tensor | float]:
        """Own rows · shared [K], the squared length of what each client stores [K], and that of shared."""
        if not self.head:
            return *self._products(None), 0.0
        return *self._products(self.head.shared), UpdateMatrix(self.head.shared.view(1, -1)).squared_norms()

    def columns(self, start: int, stop: int) -> Tensor:
        return self._dense_columns(start, stop - start, None)

    def take_columns(self, indices: Tensor) -> Tensor:
        if len(indices) and not (-self.shape[1] <= indices.min() and indices.max() < self.shape[1]):
            raise InputError(f"a column is out of range for updates of {self.shape[1]} values")
        picks, order = (indices.to(self.tail.device, torch.int64) % self.shape[1]).sort()
        taken = self._dense_columns(0, len(picks), picks)
        return taken.gather(1, order.argsort().expand_as(taken))

    def column_statistic(self, kernel: str, *arguments: int) -> Tensor:
        """float32 [P], from `trimmed_mean` or `sign_votes`."""
        out = self.tail.new_empty(self.shape[1])
        self.run(kernel, *arguments, out)
        return out

    def _dense_columns(self, start: int, count: int, picks: Tensor | None) -> Tensor:
        out = empty(len(self.tail), count, device=self.tail.device)
        self.run("dense_columns", start, count, picks, out)
        return out

    def _products(self, vector: Tensor | None) -> tuple[Tensor, Tensor]:
        dots, squares = self.tail.new_empty((2, len(self.tail)), dtype=torch.float64)
        self.run("row_products", vector, dots, squares)
        return dots, squares
