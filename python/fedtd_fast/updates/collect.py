"""Gathers a round's updates within the memory budget."""

from collections.abc import Callable

from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.updates.base import Updates
from fedtd_fast.updates.spill_file import require_disk
from fedtd_fast.updates.spilled import SpilledUpdates


def collect(train: Callable[[slice], Updates], sizes: Tensor) -> Updates:
    """The updates of all participants. `train` gives those of a run of them, and `sizes` is each one's bytes.

    `train` is called once for each run, in order: a single run if everything fits half of the budget. Otherwise
    each run goes to a temporary file before the next is trained.
    """
    total = int(sizes.sum())
    if total <= memory.budget() // 2 or len(sizes) == 1:
        return train(slice(0, len(sizes)))
    require_disk(total)
    return SpilledUpdates(train(block).run(slice(None)) for block in memory.uneven_blocks(sizes))
