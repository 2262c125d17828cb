"""Index arithmetic for runs of unequal length that lie end to end, with `ptr[i]` the start of run i."""

import torch
from torch import Tensor


def ptr_of(lengths: Tensor) -> Tensor:
    """Offsets (int64) of runs with these lengths."""
    ptr = lengths.new_zeros(len(lengths) + 1, dtype=torch.long)
    ptr[1:].copy_(lengths).cumsum_(0)
    return ptr


def owners(ptr: Tensor, total: int | None = None) -> Tensor:
    """The run (int64) that each element belongs to. Given the number of elements, the host need not wait for a GPU."""
    return torch.repeat_interleave(ptr.diff().long(), output_size=total)


def gather(ptr: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the elements of the chosen runs, and the offsets of those runs among them."""
    starts = ptr[runs].long()
    chosen = ptr_of(ptr[runs + 1] - starts)
    # Positions rise by one, and jump where a run starts. This takes a single array of their size.
    jumps = (starts - chosen[:-1]).diff(prepend=chosen.new_ones(1))
    steps = chosen.new_ones(int(chosen[-1]) + 1).index_add_(0, chosen[:-1], jumps)
    return steps.cumsum_(0)[:-1], chosen


def count(flags: Tensor, ptr: Tensor) -> Tensor:
    """How many of each run's flags are set."""
    return ptr_of(flags)[ptr.long()].diff()


def quantiles(values: Tensor, ptr: Tensor, levels: int) -> Tensor:
    """Runs x `levels`: evenly spaced quantiles of float32 values, from least to greatest, interpolated linearly.

    An empty run gives zeros.
    """
    if not len(values):
        return values.new_zeros(len(ptr) - 1, levels)
    # One sort of integers: the run in the high half, and the value's bits, made monotonic, in the low half.
    bits = values.contiguous().view(torch.int32).long()
    keys = sort_keys((owners(ptr, len(values)) << 32) + _monotonic(bits) + 2**31)
    last = (ptr.diff()[:, None] - 1).clamp(min=0)
    position = last * torch.arange(levels, dtype=torch.float64, device=ptr.device) / (levels - 1)
    ranks = torch.stack([position.floor(), position.ceil()]).long()
    picked = keys[(ptr[:-1, None] + ranks).clamp(max=len(keys) - 1)]
    low, high = _monotonic((picked & 0xFFFFFFFF) - 2**31).int().view(torch.float32)
    return (low + (high - low) * position.frac().float()).masked_fill(ptr.diff()[:, None] == 0, 0)


def sort_keys(keys: Tensor) -> Tensor:
    """May overwrite `keys`. NumPy's vectorised sort, with no indices to carry, is many times faster than torch's."""
    if keys.device.type != "cpu":
        return keys.sort().values
    keys.numpy().sort()
    return keys


def stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """As `keys.sort(stable=True)`, for int64 keys that are not negative. Where a key and its place fit in one word,
    `sort_keys` does it."""
    shift = len(keys).bit_length()
    if not (keys.is_cpu and len(keys) and int(keys.max()).bit_length() + shift < 64):
        return keys.sort(stable=True)
    packed = sort_keys((keys << shift).bitwise_or_(torch.arange(len(keys))))
    return packed >> shift, packed.bitwise_and_(2**shift - 1)


def _monotonic(bits: Tensor) -> Tensor:
    """Orders the bits of floats as the floats are ordered. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
