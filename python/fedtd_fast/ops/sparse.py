"""Differentiable sparse products whose pattern is used many times.

Torch's own backward pass sorts the indices, or scatters row by row, at every call. Here the transpose is kept, so the
backward pass is one more forward pass, and can itself be differentiated.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.ops import _extension, ragged
from fedtd_fast.ops.segments import Kernel, Segments


class Pattern:
    """Where a CSR matrix of `width` columns has entries. The kernels trust `offsets` and `columns`."""

    def __init__(self, offsets: Tensor, columns: Tensor, width: int) -> None:
        self.offsets, self.columns, self.width = offsets.long().contiguous(), columns.int().contiguous(), width
        self.height = offsets.shape[0] - 1

    @cached_property
    def by_row(self) -> Segments:
        return Segments(self.offsets)

    @property
    def rows(self) -> Tensor:
        """Each entry's row."""
        return self.by_row.owner

    @cached_property
    def transposed(self) -> "tuple[Pattern, Tensor]":
        """The pattern by column, and where each of its entries lies in this one."""
        offsets, order = grouped(self.columns, self.width)
        return Pattern(offsets, self.rows.index_select(0, order), self.height), order

    def at_columns(self, dense: Tensor) -> Tensor:
        """For each entry, the row of `dense` that its column names."""
        return self._selection @ dense

    @cached_property
    def _selection(self) -> "Sparse":
        entries = torch.arange(len(self.columns) + 1, device=self.columns.device)
        return Sparse(Pattern(entries, self.columns, self.width), torch.ones_like(self.columns, dtype=torch.float32))

    def pair_products(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of left·rightᵀ on this pattern."""
        return _PairProducts.run(self, left, right)


class Sparse:
    """A pattern with a value for each entry. A product is differentiable in both factors."""

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self.pattern, self.values = pattern, values.contiguous()

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _Product.run(self, self.values, dense)

    def transposed(self) -> "Sparse":
        if self.values.requires_grad and torch.is_grad_enabled():
            return self._transpose(self.values)
        return self._constant_transpose

    def _transpose(self, values: Tensor) -> "Sparse":
        pattern, order = self.pattern.transposed
        return Sparse(pattern, values.index_select(0, order))

    @cached_property
    def _constant_transpose(self) -> "Sparse":
        return self._transpose(self.values.detach())


def grouped(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A stable sort of keys below `count`: the offsets of each key's run, and the order (int32) that makes the runs."""
    return ragged.ptr_of(keys.bincount(minlength=count)), ragged.stable_sort(keys.long())[1].int()


class _Product(Kernel):
    @staticmethod
    def forward(context: Any, matrix: Sparse, values: Tensor, dense: Tensor) -> Tensor:
        context.matrix, pattern = matrix, matrix.pattern
        context.save_for_backward(dense if values.requires_grad else None)
        out, factors = dense.new_empty(pattern.height, dense.shape[1]), (values, dense.contiguous())
        _extension.call("sparse_product", pattern.offsets, pattern.columns, pattern.width, *factors, out.shape[1], out)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (dense,), matrix, gradient = context.saved_tensors, context.matrix, gradient.contiguous()
        _, for_values, for_dense = context.needs_input_grad
        return (
            None,
            matrix.pattern.pair_products(gradient, dense) if for_values else None,
            matrix.transposed() @ gradient if for_dense else None,
        )


class _PairProducts(Kernel):
    @staticmethod
    def forward(context: Any, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        context.pattern = pattern
        context.save_for_backward(left, right)
        out, factors = left.new_empty(pattern.columns.shape), (left.contiguous(), right.contiguous())
        _extension.call("pair_products", pattern.offsets, pattern.columns, pattern.width, *factors, left.shape[1], out)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), matrix = context.saved_tensors, Sparse(context.pattern, gradient)
        _, for_left, for_right = context.needs_input_grad
        return None, matrix @ right if for_left else None, matrix.transposed() @ left if for_right else None
