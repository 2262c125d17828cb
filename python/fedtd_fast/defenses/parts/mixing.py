"""Replaces a round's updates by weighted sums of them."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.updates import DenseUpdates, Updates, collect


def mixed(updates: Updates, count: int, weights: Callable[[slice], Tensor]) -> Updates:
    """`count` sums. `weights(run)` has a row of K coefficients for each sum of a run."""
    clients, width = updates.shape

    def sums(run: slice) -> DenseUpdates:
        out = torch.empty(run.stop - run.start, width, device=updates.device)
        for block in memory.blocks(len(out), 8 * max(clients, width)):
            out[block] = updates.weighted_sum(weights(slice(run.start + block.start, run.start + block.stop)))
        return DenseUpdates(out)

    # Counted twice, because the round's updates may already hold half of the budget.
    return collect(sums, torch.full((count,), 2 * 4 * width))
