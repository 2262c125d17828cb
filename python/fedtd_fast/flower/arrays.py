"""Flower's arrays as tensors. Whoever sent them is not trusted: nothing is unpickled, and no header sizes a buffer."""

import io
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from fedtd_fast.errors import InputError


@dataclass(frozen=True)
class Expected:
    """An array's type and shape. Along the axes `ragged` it may be shorter."""

    dtype: np.dtype
    shape: tuple[int, ...]
    ragged: tuple[int, ...] = ()

    @classmethod
    def like(cls, tensor: Tensor) -> "Expected":
        return cls(torch.empty(0, dtype=tensor.dtype).numpy().dtype, tuple(tensor.shape))

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            1 <= size <= most if axis in self.ragged else size == most
            for axis, (size, most) in enumerate(zip(shape, self.shape, strict=True))
        )


def read(record: ArrayRecord | None, expected: Mapping[str, Expected], what: str) -> dict[str, Tensor]:
    """Raises `InputError` unless the record holds just the expected arrays."""
    if record is None:
        raise InputError(f"there is no {what}.")
    if missing := expected.keys() - record.keys():
        raise InputError(f"the {what} lacks {min(missing)!r}.")
    if unknown := record.keys() - expected.keys():
        raise InputError(f"the {what} has an unknown array, {reprlib.repr(min(unknown))}.")
    return {name: _tensor(record[name], wanted, f"the {what}'s {name!r}") for name, wanted in expected.items()}


def require_finite(tensors: Mapping[str, Tensor], what: str) -> None:
    for name, values in tensors.items():
        if not values.isfinite().all():
            raise InputError(f"the {what}'s {name!r} is not finite.")


def _tensor(array: Array, expected: Expected, what: str) -> Tensor:
    """The `.npy` header decides, as in `Array.numpy`: the array's own `shape` and `dtype` are only labels."""
    file = io.BytesIO(array.data)
    try:
        np.lib.format.read_magic(file)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    except Exception:  # NumPy lets through whatever Python's parser raises.
        raise InputError(f"{what} is not a NumPy array.") from None
    if dtype != expected.dtype:
        raise InputError(f"{what} has the type {dtype.name}, not {expected.dtype.name}.")
    if not expected.fits(shape):
        limit = "at most " if expected.ragged else ""
        raise InputError(f"{what} has the shape {reprlib.repr(shape)}, where {limit}{expected.shape} is expected.")
    if len(array.data) - file.tell() != math.prod(shape) * dtype.itemsize:
        raise InputError(f"{what} does not hold as many bytes as its shape needs.")
    values = np.frombuffer(array.data, dtype, offset=file.tell())
    return torch.from_numpy(values.reshape(tuple(map(int, shape)), order="F" if fortran else "C").copy())
