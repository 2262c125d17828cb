"""Adds a round's updates up as they are made, for a server that needs only their sum."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.engine.server import Sum
from fedtd_fast.ops.mirror import all_on_host
from fedtd_fast.updates import Updates

# On the CPU, more than this is not held at once even where it fits the budget: one block used again beats fresh pages.
MOST_HELD = 256 * 2**20


def fits(update_bytes: Tensor, device: torch.device) -> bool:
    most = memory.budget() // 2
    return int(update_bytes.sum()) <= (min(MOST_HELD, most) if device.type == "cpu" else most)


def summed(parts: Iterable[Updates], sizes: Tensor, shares_of: Callable[[Tensor], Tensor]) -> Sum:
    """`parts` are runs of the participants, in order. Updates that are not finite are left out."""
    shares, finite, total, first = shares_of(sizes), torch.ones(len(sizes), dtype=torch.bool), None, 0
    for updates in parts:
        rows = slice(first, first := first + len(updates))
        part = updates.weighted_sum(shares[rows])
        # A finite sum shows that all of its updates are finite, which spares a pass over them.
        if not all_on_host(part.sum())[0].isfinite():
            usable = updates.norms().isfinite()
            part, finite[rows] = updates.weighted_sum(shares[rows] * usable), usable.cpu()
        total = part if total is None else total.double() + part
        del updates
    assert total is not None
    if finite.any() and not finite.all():
        before, shares = shares[finite], shares_of(sizes[finite])
        total = total * (shares.sum() / before.sum())
    return Sum(total.float(), shares, finite)
