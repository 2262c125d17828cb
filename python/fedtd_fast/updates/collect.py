"""Gathers a round's updates within the memory budget."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.updates.base import Updates
from fedtd_fast.updates.dense import DenseUpdates


def collect(train: Callable[[slice], Updates], sizes: Tensor) -> Updates:
    """The updates of all participants. `train` gives those of a run of them, and `sizes` is each one's bytes.

    `train` is called once for each run, in order: a single run if everything fits the budget.
    """
    if int(sizes.sum()) <= memory.budget() // 2:
        return train(slice(0, len(sizes)))
    parts = [train(block) for block in memory.blocks(len(sizes), int(sizes.max()))]
    return DenseUpdates(torch.cat([part.columns(0, part.shape[1]) for part in parts]))
