"""The orthonormal two-dimensional DCT-II: by products where they do less work, and otherwise by an FFT."""

import math
from functools import lru_cache
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops import cublas
from fedtd_fast.ops._extension import runs_cuda_sources
from fedtd_fast.ops.arrays import Array, as_kind, as_real, empty, kind_of
from fedtd_fast.ops.mirror import mirrored
from fedtd_fast.ops.update_matrix import UpdateMatrix

# Products cost `kept` multiply-adds for each value, so an FFT wins past some number of kept frequencies.
_MOST_KEPT = 128
_MOST_KEPT_IF_SPARSE = _MOST_KEPT_ON_GPU = 1024
# A narrower matrix would leave most of each tile empty, and a longer one needs too large a basis.
_SIDES = range(16, 4097)


def dct2(x: Array, keep: int | None = None) -> Array:
    """The transform over the last two axes, as `scipy.fft.dctn(x, norm="ortho", axes=(-2, -1))`.

    With `keep`, only `[..., :keep, :keep]` of it, for less work. The result is float32, unless x is float64.

    >>> dct2([[1, 1], [3, 3]])
    array([[ 4.,  0.],
           [-2.,  0.]], dtype=float32)
    """
    values = as_real(x, "x")
    if values.ndim < 2:
        raise InputError(f"x must have at least two axes, not shape {list(values.shape)}")
    if keep is not None and not (isinstance(keep, Integral) and keep >= 1):
        raise InputError(f"keep must be a positive integer, not {keep!r}")
    sides = values.shape[-2], values.shape[-1]
    kept = min(keep or sides[0], sides[0]), min(keep or sides[1], sides[1])
    on_gpu = runs_cuda_sources(values.device)
    if not values.numel():
        out = values.new_empty(values.shape[:-2] + kept)
    elif on_gpu and values.dtype == torch.float32 and _suits_products(sides, kept, _MOST_KEPT_ON_GPU):
        down, across = (_basis(side, count, values.device) for side, count in zip(sides, kept, strict=True))
        out = cublas.matmul(down.T, cublas.matmul(values, across))
    elif values.dtype == torch.float32 and _suits_products(sides, kept, _MOST_KEPT):
        out = empty(*values.shape[:-2], *kept, device=values.device)
        _by_products(UpdateMatrix(values.view(-1, sides[0] * sides[1])), sides, kept, sum(kept), out)
    else:
        out = _by_fft(_by_fft(values, -1, kept[1]), -2, kept[0])
    return as_kind(out, kind_of(x))


def square_side(count: int) -> int:
    """The side of the smallest square that holds this many values."""
    return math.isqrt(count - 1) + 1


def triangle_size(keep: int) -> int:
    return keep * keep - (keep - 2) * (keep - 1) // 2


def low_triangle(updates: UpdateMatrix, keep: int, out: Tensor) -> None:
    """Fills `out` [K, triangle_size(keep)] as `updates.low_dct` describes."""
    count, width = updates.shape
    side = square_side(width)
    most_kept = _MOST_KEPT_IF_SPARSE if updates.head else _MOST_KEPT
    if not updates.on_cuda and _suits_products((side, side), (keep, keep), most_kept):
        _by_products(updates, (side, side), (keep, keep), keep, out)
        return
    square = torch.nn.functional.pad(updates.columns(0, width), (0, side * side - width)).view(count, side, side)
    index = torch.arange(keep, device=square.device)
    out.copy_(dct2(square, keep)[:, index[:, None] + index <= keep])


def _suits_products(sides: tuple[int, int], kept: tuple[int, int], most_kept: int) -> bool:
    return all(side in _SIDES for side in sides) and max(kept) <= most_kept


def _by_products(
    updates: UpdateMatrix, sides: tuple[int, int], kept: tuple[int, int], diagonal: int, out: Tensor
) -> None:
    device, of_shared = out.device, None
    if updates.head:
        of_shared = out.new_empty(out.shape[1])
        _by_products(UpdateMatrix(updates.head.shared.view(1, -1)), sides, kept, diagonal, of_shared)
    down, across = (_basis(side, frequencies, device) for side, frequencies in zip(sides, kept, strict=True))
    updates.run("dct", down, kept[0], across, kept[1], diagonal, of_shared, out)


@lru_cache(maxsize=4)
def _basis(length: int, kept: int, device: torch.device) -> Tensor:
    """float32 [length, kept]. NumPy's cosine runs on one thread, so its bits never vary."""
    basis = np.cos(np.pi / length * np.outer(np.arange(length) + 0.5, np.arange(kept))) * math.sqrt(2 / length)
    basis[:, 0] /= math.sqrt(2)
    return mirrored(torch.from_numpy(basis).float(), device)


def _by_fft(values: Tensor, axis: int, kept: int) -> Tensor:
    if values.device.type != "cpu":
        return by_torch_fft(values.movedim(axis, -1), kept).movedim(-1, axis)
    import scipy.fft

    # The second axis is transformed in the first one's result.
    out = scipy.fft.dct(
        values.numpy(), axis=axis, norm="ortho", overwrite_x=axis == -2, workers=torch.get_num_threads()
    )
    return torch.from_numpy(out).narrow(axis, 0, kept)


def by_torch_fft(values: Tensor, kept: int) -> Tensor:
    """Along the last axis, for devices that SciPy cannot reach: the FFT of the padded values, shifted half a step."""
    length = values.shape[-1]
    frequency = torch.arange(kept, dtype=values.dtype, device=values.device)
    size = ((2 - (frequency == 0).to(values.dtype)) / length).sqrt()
    shift = torch.polar(size, -math.pi / (2 * length) * frequency)
    return (torch.fft.rfft(values, 2 * length)[..., :kept] * shift).real
