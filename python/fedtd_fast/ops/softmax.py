"""Softmax over a few classes. On the CPU torch takes such rows one at a time, which costs as much as a graph layer."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function

from fedtd_fast.ops import _extension
from fedtd_fast.ops.segments import Kernel

# From here on torch's is as fast.
WIDEST = 48
# Each with whether it takes the logarithm.
SOFTMAXES = {
    getattr(owner, name): name != "softmax"
    for owner in (torch, Tensor, functional)
    for name in ("softmax", "log_softmax")
}


_diverting = ContextVar("diverting", default=False)
Function = TypeVar("Function", bound=Callable[..., Any])


def softmax(values: Tensor) -> Tensor:
    """Of each row of a matrix, like `log_softmax`."""
    return _Softmax.run(values, False) if _is_narrow(values) else values.softmax(1)


def log_softmax(values: Tensor) -> Tensor:
    return _Softmax.run(values, True) if _is_narrow(values) else values.log_softmax(1)


def diverted(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls code that is written in plain torch, and gives its softmaxes to ours."""
    token = _diverting.set(True)
    try:
        with _Diversion():
            return function(*arguments)
    finally:
        _diverting.reset(token)


def undiverted(function: Function) -> Function:
    """For our own code that `diverted` code calls, since the diversion costs a little at each torch call."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _diverting.get():
            return function(*args, **kwargs)
        token = _diverting.set(False)
        try:
            return handle_torch_function(function, (), *args, **kwargs)
        finally:
            _diverting.reset(token)

    return cast(Function, wrapper)


class _Diversion(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SOFTMAXES and 1 <= len(args) <= 2 and kwargs.get("dtype") is None and "out" not in kwargs:
            dim = args[1] if len(args) == 2 else kwargs.get("dim")
            if dim in (1, -1) and _is_narrow(args[0]):
                return _Softmax.run(args[0], SOFTMAXES[func])
        return func(*args, **kwargs)


def _is_narrow(values: Tensor) -> bool:
    if values.dim() != 2 or values.dtype != torch.float32 or values.layout != torch.strided:
        return False
    # Under vmap and its kin, a tensor has no memory of its own.
    plain = type(values) is Tensor and not torch._C._are_functorch_transforms_active()
    return plain and 0 < values.shape[1] <= WIDEST and not _extension.runs_cuda_sources(values.device)


class _Softmax(Kernel):
    @staticmethod
    def forward(context: Any, values: Tensor, logarithm: bool) -> Tensor:
        context.logarithm, out = logarithm, values.new_empty(values.shape)
        _extension.call("row_softmax", values.contiguous(), None, values.shape[1], logarithm, out)
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (result,), logarithm = context.saved_tensors, context.logarithm
        if torch.is_grad_enabled():
            if logarithm:
                return gradient - result.exp() * gradient.sum(1, keepdim=True), None
            return result * (gradient - (gradient * result).sum(1, keepdim=True)), None
        out = torch.empty_like(result)
        _extension.call("row_softmax", result, gradient.contiguous(), result.shape[1], logarithm, out)
        return out, None
