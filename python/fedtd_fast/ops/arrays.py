"""Kernels take torch, NumPy or CuPy arrays and return the same kind. Inside, everything is a tensor."""

import math
from typing import Any, Literal

import numpy as np
import torch

from fedtd_fast.errors import InputError

Array = Any
Kind = Literal["torch", "numpy", "cupy"]

_CACHE_LINE = 64


def kind_of(array: Array) -> Kind:
    if isinstance(array, torch.Tensor):
        return "torch"
    return "cupy" if type(array).__module__.partition(".")[0] == "cupy" else "numpy"


def as_tensor(array: Array, name: str) -> torch.Tensor:
    """A dense tensor that shares the array's memory where the layout allows. Lists count as NumPy arrays."""
    kind = kind_of(array)
    if kind == "torch":
        if array.layout != torch.strided:
            raise InputError(f"{name} must be a dense array, not {array.layout}")
        return torch.Tensor.detach(array)
    if kind == "cupy":
        # CuPy copies onto its current GPU, and has torch wait for that GPU's stream, wherever the array lies.
        with array.device:
            return torch.from_dlpack(array if array.flags.c_contiguous else array.copy())
    try:
        return torch.from_numpy(np.require(array, requirements=["C", "A", "W", "E"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def as_kind(tensor: torch.Tensor, kind: Kind) -> Array:
    if kind == "torch":
        return tensor
    if kind == "numpy":
        return tensor.cpu().numpy()
    import cupy

    return cupy.from_dlpack(tensor)


def as_real(array: Array, name: str) -> torch.Tensor:
    """A contiguous tensor: float64 if the array is, and otherwise float32."""
    tensor = as_tensor(array, name)
    if tensor.is_complex():
        raise InputError(f"{name} must be real, not {tensor.dtype}")
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).contiguous()


def empty(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device) -> torch.Tensor:
    """For large outputs. NumPy asks the system for huge pages, which are several times quicker to fault in."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 2**22:
        return torch.empty(shape, dtype=dtype, device=device)
    raw = torch.from_numpy(np.empty(size + _CACHE_LINE, np.uint8))
    start = -raw.data_ptr() % _CACHE_LINE
    return raw[start : start + size].view(dtype).view(shape)
