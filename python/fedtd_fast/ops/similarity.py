"""Inner products between all pairs of rows."""

import math
from numbers import Real

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops import cublas
from fedtd_fast.ops._extension import call, runs_cuda_sources
from fedtd_fast.ops.arrays import Array, as_kind, as_real, empty, kind_of
from fedtd_fast.ops.update_matrix import UpdateMatrix

# The work is quadratic, and takes minutes here.
MAX_VIRTUAL_NODES = 1_000_000

_TINY = torch.finfo(torch.float32).tiny
# What a multiply-add costs in the sparse product, with its scattering, over one in the dense product.
_SPARSE_COST, _SPARSE_COST_ON_GPU = 2.0, 16.0
# On a GPU, the same for looking for one client's row among another's.
_SEARCH_COST = 2.0


def pairwise_cosine(x: Array) -> Array:
    """[K, K] cosines between the rows of x [K, D], and 0 for a row of zeros. float32, unless x is float64.

    >>> pairwise_cosine([[3, 4], [0, 2], [0, 0]]).round(3)
    array([[1. , 0.8, 0. ],
           [0.8, 1. , 0. ],
           [0. , 0. , 0. ]], dtype=float32)
    """
    rows = _matrix(x, "x")
    count = len(rows)
    if rows.device.type == "cpu":
        memory.require(count * count * rows.element_size(), f"a matrix of cosines between {count:,} rows")
    if rows.dtype == torch.float64:
        unit = _unit_rows(rows, "x")
        return as_kind(unit @ unit.T, kind_of(x))
    scale = _inverse_norms(rows, "x")
    return as_kind(_multiply(rows, scale, slice(None), torch.float32), kind_of(x))


def virtual_degrees(z: Array, homophily: Array, tau: float) -> Array:
    """int64 [K]: how many other clients n have cos(z_m, z_n) × (1 − |h_m − h_n|) ≥ tau, judged in float32.

    A homophily of NaN is unknown, and makes the second factor 1. Memory is linear in K.

    >>> virtual_degrees([[1, 0], [1, 0], [1, 1]], [0.9, 0.1, float("nan")], tau=0.5)
    array([1, 1, 2])
    """
    rows = _matrix(z, "z")
    _refuse_too_many(rows)
    shares = as_real(homophily, "homophily").to(rows.device, torch.float32)
    if shares.shape != (len(rows),):
        raise InputError(f"homophily must have shape [{len(rows)}], one for each row of z, not {list(shares.shape)}")
    if ((shares < 0) | (shares > 1)).any():
        raise InputError("homophily must be between 0 and 1, or NaN where it is unknown")
    if not isinstance(tau, Real) or math.isnan(tau):
        raise InputError(f"tau must be a number other than NaN, not {tau!r}")
    if rows.dtype == torch.float64:
        rows = _unit_rows(rows, "z").float()
    return as_kind(_count_links(rows, _inverse_norms(rows, "z"), shares, tau), kind_of(z))


def unchecked_virtual_degrees(z: Tensor, homophily: Tensor, tau: float) -> Tensor:
    """For values that the server has screened or will. Checking them would make the host wait for a GPU."""
    rows = z.float().contiguous()
    _refuse_too_many(rows)
    return _count_links(rows, _inverse(UpdateMatrix(rows).squared_norms()), homophily.float().contiguous(), tau)


def _refuse_too_many(rows: Tensor) -> None:
    if len(rows) > MAX_VIRTUAL_NODES:
        raise InputError(f"z has {len(rows):,} rows, and the limit is {MAX_VIRTUAL_NODES:,}")


def _count_links(rows: Tensor, scale: Tensor, homophily: Tensor, tau: float) -> Tensor:
    degrees = rows.new_zeros(len(rows), dtype=torch.int32)
    call("virtual_degrees", rows, scale, rows.shape[1], homophily, float(tau), degrees)
    return degrees.long()


def gram(updates: UpdateMatrix, rows: slice) -> Tensor:
    """float64 inner products of a run of rows with all rows, right to about 10⁻⁷ of the product of their norms."""
    count, width = updates.shape
    if updates.head and _stays_sparse(updates):
        return _sparse_gram(updates, rows)
    scale = _power_of_two_scale(updates.squared_norms())
    if not updates.head:
        return _unscale(_multiply(updates.tail, scale, rows, torch.float64), scale, rows)
    if len(range(count)[rows]) == count and fits_whole(updates):
        return _unscale(_multiply(updates.columns(0, width), scale, rows, torch.float64), scale, rows)
    blocks = (updates.columns(block.start, block.stop) for block in memory.blocks(width, 4 * count))
    total = _multiply(next(blocks), scale, rows, torch.float64)
    for block in blocks:
        total += _multiply(block, scale, rows, torch.float64)
    return _unscale(total, scale, rows)


def fits_whole(updates: UpdateMatrix) -> bool:
    """Whether all inner products exceed a block, yet are best made in one symmetric product, from a dense copy."""
    count, width = updates.shape
    room = max(8 * count, 4 * width) * count <= memory.budget() // 4
    return room and not updates.on_cuda and len(list(memory.blocks(count, 8 * count))) > 1


def _stays_sparse(updates: UpdateMatrix) -> bool:
    assert updates.head
    count, dense_cost = len(updates.tail), len(updates.tail) ** 2 * len(updates.head.shared)
    holders, sample = torch.bincount(updates.head.row_ids), updates.head.values[::101]
    pairs = int((holders * holders).sum())
    if updates.on_cuda:
        return _SPARSE_COST_ON_GPU * pairs + _SEARCH_COST * count * len(updates.head.row_ids) < dense_cost
    # The sparse product leaves out rows of zeros.
    nonzero = int(sample.any(1).sum()) / max(1, len(sample))
    return _SPARSE_COST * pairs * nonzero**2 < dense_cost


def _sparse_gram(updates: UpdateMatrix, rows: slice) -> Tensor:
    """With S the shared part: (s·S + own)·(t·S + other) = own·other + s·c(other) + t·c(own), c = own·S + s·S·S/2."""
    assert updates.head
    with_shared, squares, of_shared = updates.inner_parts
    scale = _power_of_two_scale(squares)
    total = _multiply(updates.tail, scale, rows, torch.float64)
    updates.run("sparse_gram", scale, *rows.indices(len(scale))[:2], total)
    _unscale(total, scale, rows)
    shared_scale = updates.head.shared_scale.double()
    cross = with_shared + shared_scale * of_shared / 2
    # In runs of rows that stay in cache. Separate products and sums keep the result exactly symmetric.
    step = max(1, (2**22 if updates.on_cuda else 2**15) // len(scale))
    for out, own_scale, own_cross in zip(
        *(t.split(step) for t in (total, shared_scale[rows], cross[rows])), strict=True
    ):
        out += (own_scale[:, None] * cross).add_(own_cross[:, None] * shared_scale)
    return total


def _multiply(x: Tensor, scale: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
    a, depth = x[rows], x.shape[1]
    if not (depth and len(a)):
        return x.new_zeros(len(a), len(x), dtype=dtype)
    if runs_cuda_sources(x.device):
        return cublas.inner_products(x, scale, rows, dtype)
    out = empty(len(a), len(x), dtype=dtype, device=x.device)
    call("gram", a, scale[rows], x, scale, depth, *((out, None) if dtype == torch.float32 else (None, out)))
    return out


def _power_of_two_scale(squared_norms: Tensor) -> Tensor:
    """Brings each row near unit length with no rounding, so that no float32 product overflows or vanishes."""
    norms = squared_norms.sqrt().nan_to_num(1).clamp(_TINY, 0.25 / _TINY)
    return (norms.frexp().mantissa / norms).float()


def _unscale(products: Tensor, scale: Tensor, rows: slice) -> Tensor:
    inverse = 1 / scale.double()
    return products.mul_(inverse).mul_(inverse[rows, None])


def _matrix(array: Array, name: str) -> Tensor:
    rows = as_real(array, name)
    if rows.ndim != 2 or not rows.shape[1]:
        raise InputError(f"{name} must have shape [K, D] with D at least 1, not {list(rows.shape)}")
    return rows


def _inverse_norms(rows: Tensor, name: str) -> Tensor:
    return _inverse(_finite(UpdateMatrix(rows).squared_norms(), name))


def _inverse(squared_norms: Tensor) -> Tensor:
    norms = squared_norms.sqrt()
    return torch.where(norms < _TINY, 0, 1 / norms).float()


def _unit_rows(rows: Tensor, name: str) -> Tensor:
    """For float64, whose squares have no wider type to be summed in."""
    largest = _finite(rows.abs().amax(1), name)
    return torch.nn.functional.normalize(rows / largest.where(largest > 0, 1)[:, None], dim=1)


def _finite(of_rows: Tensor, name: str) -> Tensor:
    finite = of_rows.isfinite()
    if not finite.all():
        raise InputError(f"row {int((~finite).nonzero()[0, 0])} of {name} holds NaN or infinity")
    return of_rows
