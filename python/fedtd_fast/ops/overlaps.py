"""How alike sets of valued positions are, summed over all pairs. csrc/common/overlaps.h has the formula."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops._extension import call, runs_cuda_sources

# Values that differ by less than this share of their size differ by rounding alone.
ROUNDING = 1e-12


def overlap_sums(positions: Tensor, values: Tensor, universe: int, shares: Tensor) -> Tensor:
    """float64 [sets], from int32 `positions` and non-negative float32 `values` [sets, size], and float64 `shares`."""
    least, most = positions.aminmax()
    if least < 0 or most >= universe:
        raise InputError(f"a set's position is outside 0 to {universe - 1}")
    out = torch.zeros_like(shares)
    if not runs_cuda_sources(positions.device):
        call("overlaps", positions.shape[1], universe, ROUNDING, positions, values, shares, out)
        return out
    sets, size = positions.shape
    for run in memory.blocks(sets, 8 * (3 * universe + 12 * sets)):
        places = positions[run].T.long()
        ones = shares.new_zeros(universe, run.stop - run.start).scatter_(0, places, 1)
        others = torch.zeros_like(ones).scatter_(0, places, values[run].T.double())
        for own in memory.blocks(sets, 24 * size):
            similarity = _similarities(positions[own], values[own].double(), ones, others)
            similarity.diagonal(own.start - run.start).zero_()
            out[own] += similarity @ shares[run]
    return out


def _similarities(positions: Tensor, values: Tensor, ones: Tensor, others: Tensor) -> Tensor:
    """The sums over shared positions are products of the sparse sets with dense tables of a run of them."""
    shared, y, yy = (embedding_bag(positions, table, mode="sum") for table in (ones, others, others.square()))
    x, xx, xy = (
        embedding_bag(positions, table, mode="sum", per_sample_weights=own)
        for table, own in ((ones, values), (ones, values.square()), (others, values))
    )
    spread = (_scatter(shared, x, xx) * _scatter(shared, y, yy)).sqrt()
    correlation = torch.where(spread > 0, (shared * xy - x * y) / spread, 0).clamp(-1, 1)
    return shared / (2 * positions.shape[1] - shared) + (1 + correlation) / 2


def _scatter(count: Tensor, sums: Tensor, squares: Tensor) -> Tensor:
    """n·Σx² − (Σx)², or 0 if the values are equal but for rounding."""
    scatter = count * squares - sums.square()
    return scatter * (scatter > ROUNDING * count * squares)
