"""Kernels take torch, NumPy or CuPy arrays and return the same kind. Inside, everything is a tensor."""

from typing import Any, Literal

import numpy as np
import torch

from fedtd_fast.errors import InputError

Array = Any
Kind = Literal["torch", "numpy", "cupy"]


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
