"""Index arithmetic for runs of unequal length that lie end to end, with `ptr[i]` the start of run i."""

import torch
from torch import Tensor


def ptr_of(lengths: Tensor) -> Tensor:
    """Offsets (int64) of runs with these lengths."""
    return torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))


def owners(ptr: Tensor) -> Tensor:
    """The run (int64) that each element belongs to."""
    return torch.repeat_interleave(ptr.diff().long())


def gather(ptr: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the elements of the chosen runs, and the offsets of those runs among them."""
    starts = ptr[runs].long()
    chosen = ptr_of(ptr[runs + 1] - starts)
    owner = owners(chosen)
    return torch.arange(len(owner), device=ptr.device) + (starts - chosen[:-1])[owner], chosen


def count(flags: Tensor, ptr: Tensor) -> Tensor:
    """How many of each run's flags are set."""
    return ptr_of(flags)[ptr.long()].diff()
