"""What defenses read from the sorted rows or columns of a matrix: natively on the CPU, and elsewhere by torch's
sort, which is also the reference. Matrices are float32 unless stated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.ops._extension import call, runs_cuda_sources

# The threads share these slices of the columns. Their number is fixed, so that the order of the sums is.
_SLICES = 16


def sorted_keys(keys: Tensor) -> Tensor:
    """A contiguous int64 matrix with each row ascending. It may be overwritten."""
    if runs_cuda_sources(keys.device):
        return keys.sort().values
    call("sort_rows", keys.shape[1], keys)
    return keys


def row_ranks(matrix: Tensor, ranks: Sequence[int]) -> Tensor:
    """[rows, ranks]: each row's values of these ranks, from 0 for the least."""
    return _select(matrix, ranks, slice(None), None)


def row_summaries(matrix: Tensor, ranks: Sequence[int], columns: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """`row_ranks` within a run of columns, and float64 [rows, 3]: the sum, Σ (x − mean)², how many exceed the mean."""
    if not runs_cuda_sources(matrix.device):
        moments = matrix.new_empty(len(matrix), 3, dtype=torch.float64)
        return _select(matrix, ranks, columns, moments), moments
    values = matrix[:, columns].double()
    sums = values.sum(1, keepdim=True)
    mean = sums / values.shape[1]
    moments = torch.column_stack([sums, (values - mean).square_().sum(1), (values > mean.float()).sum(1)])
    return _select(matrix, ranks, columns, None), moments


def _select(matrix: Tensor, ranks: Sequence[int], columns: slice, moments: Tensor | None) -> Tensor:
    if runs_cuda_sources(matrix.device):
        return matrix[:, columns].sort().values[:, list(ranks)]
    ascending, width = sorted(set(ranks)), matrix.shape[1]
    out = matrix.new_empty(len(matrix), len(ascending))
    call("row_ranks", matrix.contiguous(), width, *columns.indices(width)[:2], torch.tensor(ascending), out, moments)
    return out[:, [ascending.index(rank) for rank in ranks]]


def row_ends(matrix: Tensor, count: int) -> Tensor:
    """int32 [2, rows, `count`]: where the largest and the smallest of each row of non-negative values lie, ascending.

    Of equal values the earliest are taken.
    """
    if runs_cuda_sources(matrix.device):
        bits = matrix.view(torch.int32).long() << 32
        keys = torch.stack([-bits, bits]).add_(torch.arange(matrix.shape[1], device=matrix.device))
        return (keys.topk(count, largest=False).values & 2**32 - 1).sort().values.int()
    out = matrix.new_empty(2, len(matrix), count, dtype=torch.int32)
    call("row_ends", matrix.contiguous(), matrix.shape[1], count, out)
    return out


def column_distances(matrix: Tensor) -> Tensor:
    """float64 [rows]: each row's sum of L1 distances to all rows. It costs a sort of each column, not all pairs."""
    count, width = matrix.shape
    if runs_cuda_sources(matrix.device):
        runs = memory.blocks(width, 40 * count)
        return torch.stack([distance_sums(matrix[:, run].T).sum(0) for run in runs]).sum(0)
    out = matrix.new_empty(_SLICES, count, dtype=torch.float64)
    call("column_distances", matrix.contiguous(), width, out)
    return out.cumsum(0)[-1]


@threads.limited_to(1)
def distance_sums(values: Tensor) -> Tensor:
    """Σ_j |x_i − x_j| along the last axis, in float64. In sorted order each sum follows from a running total."""
    ordered, order = values.sort()
    ordered, count = ordered.double(), values.shape[-1]
    ordered -= ordered[..., count // 2, None].clone()
    running = ordered.cumsum(-1)
    sums = ordered.mul_(2 * torch.arange(1, count + 1, device=values.device) - count)
    sums.add_(running[..., -1:]).sub_(running, alpha=2)
    return running.scatter_(-1, order, sums)


def column_cores(matrix: Tensor, chosen: Tensor, dropped: int) -> Tensor:
    """Each column's mean over the ascending `chosen` rows, without the `dropped` values farthest from their median."""
    if runs_cuda_sources(matrix.device):
        runs = memory.blocks(matrix.shape[1], 40 * len(chosen))
        return torch.cat([_row_cores(matrix[chosen, run].T, dropped) for run in runs])
    out = matrix.new_empty(matrix.shape[1])
    call("column_cores", matrix.contiguous(), matrix.shape[1], chosen, dropped, out)
    return out


def _row_cores(values: Tensor, dropped: int) -> Tensor:
    """The values that stay are a run of the sorted ones."""
    ordered, count = values.sort().values.double(), values.shape[1]
    middle = (ordered[:, (count - 1) // 2, None] + ordered[:, count // 2, None]) / 2
    start = (middle - ordered[:, :dropped] > ordered[:, count - dropped :] - middle).sum(1, keepdim=True)
    return ordered.gather(1, start + torch.arange(count - dropped, device=values.device)).mean(1).float()
