"""Differentiable sparse products whose pattern is used many times.

Torch's own backward pass sorts the indices, or scatters row by row, at every call. Here the transpose is kept, so the
backward pass is one more forward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.ops import ragged


@dataclass(frozen=True)
class Csr:
    offsets: Tensor
    columns: Tensor
    values: Tensor

    def times(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns, dense, self.offsets, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )

    def transposed(self, width: int) -> "Csr":
        order = self.columns.argsort(stable=True)
        offsets = ragged.ptr_of(self.columns.bincount(minlength=width))
        return Csr(offsets.int(), ragged.owners(self.offsets)[order].int(), self.values[order])


def product(matrix: Csr, transposed: Csr, dense: Tensor) -> Tensor:
    """matrix·dense, differentiable in `dense` and in the matrix's values."""
    return _Product.apply(matrix.times(dense.detach()), dense, transposed)


def pair_products(rows: Tensor, upper: Csr, symmetric: Csr, pair_of: Tensor) -> Tensor:
    """The entries of rows·rowsᵀ on the pattern `upper`. Entry i of `symmetric` is, or mirrors, entry `pair_of[i]`."""
    return _PairProducts.apply(rows, upper, symmetric, pair_of)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, dense: Tensor, transposed: Csr) -> Tensor:
        context.transposed = transposed
        return result

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor, None]:
        matrix = context.transposed
        return slope, Csr(matrix.offsets, matrix.columns, matrix.values.detach()).times(slope.contiguous()), None


class _PairProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, upper: Csr, symmetric: Csr, pair_of: Tensor) -> Tensor:
        context.rows, context.symmetric, context.pair_of = rows.detach(), symmetric, pair_of
        # They are the gradient of a sparse product in its values, which torch computes without gathering any rows.
        with torch.enable_grad():
            values = upper.values.detach().requires_grad_()
            return torch.autograd.grad(Csr(upper.offsets, upper.columns, values).times(context.rows), values, rows)[0]

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None, None]:
        pattern, slopes = context.symmetric, slope.index_select(0, context.pair_of)
        return Csr(pattern.offsets, pattern.columns, slopes).times(context.rows), None, None, None
