"""Small statistics that have a defined value on degenerate input, and the same bits at any thread count."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import memory, seeds, threads
from fedtd_fast.ops.order_statistics import row_ranks
from fedtd_fast.updates import Updates

# Values that differ by less than this share of their size differ by rounding alone.
ROUNDING = 1e-12
# Past this size, Lanczos iteration finds a few eigenvectors sooner than a full decomposition does.
LARGEST_FULL_DECOMPOSITION = 256
CACHE_BYTES = 2**20


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient, or 0 where the denominator is 0."""
    return torch.where(denominator == 0, 0, numerator / denominator)


def cache_blocks(count: int, item_bytes: int) -> Iterator[slice]:
    """Runs so short that a chain of elementwise steps stays in the processor's cache, and within the budget."""
    step = max(1, min(CACHE_BYTES, memory.budget() // 64) // item_bytes)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@threads.limited_to(1)
def row_sums(values: Tensor) -> Tensor:
    return values.sum(-1)


def distances_to(point: Tensor, updates: Updates, norms: Tensor) -> Tensor:
    """Each update's distance from one vector. `norms` are the updates' lengths."""
    return (norms.square() - 2 * updates.dot(point) + row_sums(point.double().square())).clamp(min=0).sqrt()


def sorted_rows(values: Tensor) -> Tensor:
    """Ascending along the last axis. NumPy's vectorised sort is several times faster than torch's on the CPU."""
    return torch.from_numpy(np.sort(values.contiguous().numpy())) if values.is_cpu else values.sort().values


def median(values: Tensor) -> Tensor:
    """Over the first axis. Unlike torch's, it averages the two middle values of an even count."""
    ordered = sorted_rows(values.movedim(0, -1))
    return (ordered[..., (len(values) - 1) // 2] + ordered[..., len(values) // 2]) / 2


def largest(values: Tensor, count: int) -> Tensor:
    """Marks exactly `count` (at least 1) of each row's values: the largest, and of equal ones the earliest."""
    place = values.shape[-1] - count
    if values.is_cpu and values.dtype == torch.float32 and values.dim() == 2:
        cut = row_ranks(values, [place])
    elif values.is_cpu:
        cut = torch.from_numpy(np.partition(values.numpy(), place)[..., place, None].copy())
    else:
        cut = values.kthvalue(place + 1, keepdim=True).values
    above, tied = values > cut, values == cut
    return above | tied & (tied.cumsum(-1, dtype=torch.int32) <= count - above.sum(-1, keepdim=True, dtype=torch.int32))


@threads.limited_to(1)
def spread(values: Tensor) -> Tensor:
    """Each column's population standard deviation, or 0 if the column is constant but for rounding."""
    deviation, mean = torch.std_mean(values, 0, correction=0)
    return deviation * (deviation > ROUNDING * mean.abs())


@threads.limited_to(1)
def standardized(values: Tensor) -> Tensor:
    """Columns with mean 0 and variance 1. A constant column becomes 0."""
    deviation = spread(values)
    return (values - values.mean(0)).mul_(ratio(torch.ones_like(deviation), deviation))


def unit_interval(values: Tensor) -> Tensor:
    """Scaled to run from 0 to 1. Equal values all become 1."""
    width = values.max() - values.min()
    return torch.where(width > ROUNDING * values.abs().max(), (values - values.min()) / width, 1)


def logit_weights(values: Tensor, epsilon: float = 0) -> Tensor:
    """ln(v/(1 − v) + ε) + ½ within [0, 1], which is 0 up to v ≈ 0.378 and 1 from v ≈ 0.622."""
    return ((values / (1 - values) + epsilon).log() + 0.5).clamp(0, 1)


@threads.limited_to(1)
def principal_components(points: Tensor, count: int = 2) -> Tensor:
    """The K points' coordinates on their `count` leading principal axes, and 0 on axes that they lack."""
    centred = points - points.mean(0)
    if len(points) <= LARGEST_FULL_DECOMPOSITION:
        return embed_inner_products(centred @ centred.T, count)
    return coordinates(*_eigenpairs_of_product([centred, centred.T], count), count)


@threads.limited_to(1)
def embed_inner_products(gram: Tensor, count: int) -> Tensor:
    """The principal components of centred points, from their K x K inner products."""
    if len(gram) <= LARGEST_FULL_DECOMPOSITION:
        values, vectors = torch.linalg.eigh(gram)
        return coordinates(values, vectors, count)
    return coordinates(*_eigenpairs_of_product([gram], count), count)


def leading_eigenpairs(
    times: Callable[[Tensor], Tensor], like: Tensor, count: int, tolerance: float = 0
) -> tuple[Tensor, Tensor]:
    """Ascending, of the symmetric matrix that `times` multiplies by. It takes vectors `like` that one, and is not 0."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    size = len(like)
    matrix = LinearOperator((size, size), lambda vector: times(like.new_tensor(vector)).cpu().numpy(), dtype=np.float64)
    start = seeds.numpy_rng(0, "lanczos").standard_normal(size)
    with threads.single_threaded_numpy():
        values, vectors = eigsh(matrix, count, which="LA", v0=start, tol=tolerance)
    return like.new_tensor(values), like.new_tensor(vectors)


def _eigenpairs_of_product(factors: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """The product is symmetric and never formed."""
    first = factors[0]
    if not first.any():
        return first.new_zeros(count), first.new_zeros(len(first), count)

    def times(product: Tensor) -> Tensor:
        for factor in reversed(factors):
            product = factor @ product
        return product

    return leading_eigenpairs(times, first[:, 0], count)


def coordinates(ascending_values: Tensor, vectors: Tensor, count: int) -> Tensor:
    """Principal components, from the eigenpairs of the centred points' inner products."""
    values, vectors = ascending_values[-count:].flip(0), vectors[:, -count:].flip(1)
    lengths = (values * (values > ROUNDING * values[0].abs())).sqrt()
    # An axis has no sign of its own. Pointing it at the skew keeps plots alike from round to round.
    signs = torch.where(vectors.pow(3).sum(0) < 0, -1, 1)
    return torch.nn.functional.pad(vectors * lengths * signs, (0, count - len(values)))
