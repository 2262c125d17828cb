"""Operations on rows that lie end to end by client, in which each client has weights or random numbers of its own.

Each one's gradient is another of them, so they can be differentiated any number of times.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.ops import _extension, ragged


class Kernel(torch.autograd.Function):
    """A differentiable call of the extension."""

    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        """As `apply`, but without its cost where no gradient is recorded, as in most backward passes."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(_Unrecorded(), *arguments)

    @staticmethod
    def gradients_of(
        same: Callable[..., Tensor], inputs: Sequence[Tensor | None], gradient: Tensor
    ) -> list[Tensor | None]:
        """For a backward pass that must itself be differentiable: the gradients through `same`, made of steps."""
        # Aliases, since one input may depend on another.
        inputs = [value if value is None else value.view_as(value) for value in inputs]
        wanted = [value for value in inputs if value is not None and value.requires_grad]
        found = dict(zip(wanted, torch.autograd.grad(same(*inputs), wanted, gradient, create_graph=True), strict=True))
        return [None if value is None else found.get(value) for value in inputs]


class _Unrecorded:
    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


class Segments:
    """Segment k has the rows `ptr[k]` to `ptr[k + 1] - 1`, and may have none. Values are float32."""

    def __init__(self, ptr: Tensor) -> None:
        self.ptr, self.rows = ptr.long().contiguous(), int(ptr[-1])

    def __len__(self) -> int:
        return self.ptr.shape[0] - 1

    @cached_property
    def sizes(self) -> Tensor:
        return self.ptr.diff()

    @cached_property
    def owner(self) -> Tensor:
        return ragged.owners(self.ptr)

    def matmul(self, x: Tensor, weights: Tensor, *, transposed: bool = False) -> Tensor:
        """Each row of `x` times its segment's matrix, from K x in x out, or if transposed from K x out x in."""
        return _Matmul.run(self, x, weights, transposed)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """K x a x b: leftᵀ·right within each segment, from rows x a and rows x b."""
        return _Outer.run(self, left, right)

    def sum(self, values: Tensor) -> Tensor:
        """Rows x ... to K x ..."""
        return _Sum.run(self, values)

    def mean(self, values: Tensor) -> Tensor:
        """An empty segment gives 0."""
        return self.sum(values) / (
            self._divisors if values.dim() == 1 else self._divisors.view(-1, *[1] * (values.dim() - 1))
        )

    @cached_property
    def _divisors(self) -> Tensor:
        return self.sizes.clamp(min=1).float()

    def max(self, values: Tensor) -> Tensor:
        """An empty segment gives 0, and rows that tie share the gradient."""
        owner = self.owner.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        lowest = values.new_full((len(self), *values.shape[1:]), -math.inf)
        return lowest.scatter_reduce(0, owner, values, "amax").nan_to_num(math.nan, math.inf, 0)

    def spread(self, values: Tensor) -> Tensor:
        """K x ... to rows x ..."""
        return _Spread.run(self, values)

    def draw(self, key: int, numbers: Tensor, shape: tuple[int, ...] = (), dropout: float = 0.0) -> Tensor:
        """Rows x `shape`, uniform in [0, 1), or with `dropout` its factors. Segment k's depend only on `numbers[k]`."""
        out = torch.empty(self.rows, *shape, device=self.ptr.device)
        _extension.call("segment_draws", self.ptr, self.rows, numbers, key, math.prod(shape), dropout, out)
        return out


def matmul(x: Tensor, weights: Tensor) -> Tensor:
    """`x @ weights`. On AMD's processors torch's BLAS leaves the widest vectors unused, and takes twice as long."""
    return Segments(torch.tensor([0, len(x)])).matmul(x, weights[None]) if x.is_cpu else x @ weights


class _Matmul(Kernel):
    @staticmethod
    def forward(context: Any, segments: Segments, x: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        context.segments, context.transposed = segments, transposed
        context.save_for_backward(x, weights)
        depth, width = weights.shape[:0:-1] if transposed else weights.shape[1:]
        out, factors = x.new_empty(segments.rows, width), (x.contiguous(), weights.contiguous())
        _extension.call("segment_matmul", segments.ptr, segments.rows, *factors, depth, width, transposed, out)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), segments, transposed = context.saved_tensors, context.segments, context.transposed
        _, for_x, for_weights, _ = context.needs_input_grad
        return (
            None,
            segments.matmul(gradient, weights, transposed=not transposed) if for_x else None,
            segments.outer(*((gradient, x) if transposed else (x, gradient))) if for_weights else None,
            None,
        )


class _Outer(Kernel):
    @staticmethod
    def forward(context: Any, segments: Segments, left: Tensor, right: Tensor) -> Tensor:
        context.segments = segments
        context.save_for_backward(left, right)
        shape, factors = (left.shape[1], right.shape[1]), (left.contiguous(), right.contiguous())
        out = left.new_empty(len(segments), *shape)
        _extension.call("segment_outer", segments.ptr, segments.rows, *factors, *shape, out)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), segments = context.saved_tensors, context.segments
        _, for_left, for_right = context.needs_input_grad
        return (
            None,
            segments.matmul(right, gradient, transposed=True) if for_left else None,
            segments.matmul(left, gradient) if for_right else None,
        )


class _Sum(Kernel):
    @staticmethod
    def forward(context: Any, segments: Segments, values: Tensor) -> Tensor:
        context.segments = segments
        out, width = values.new_empty(len(segments), *values.shape[1:]), math.prod(values.shape[1:])
        _extension.call("segment_outer", segments.ptr, segments.rows, None, values.contiguous(), 1, width, out)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, context.segments.spread(gradient)


class _Spread(Kernel):
    @staticmethod
    def forward(context: Any, segments: Segments, values: Tensor) -> Tensor:
        context.segments = segments
        return values.contiguous().index_select(0, segments.owner)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, context.segments.sum(gradient)
