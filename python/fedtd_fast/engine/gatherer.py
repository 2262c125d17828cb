"""Brings a round's updates from the trainer to the server: whole, or folded into their mean as they are made."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.attacks.base import Attack
from fedtd_fast.defenses.base import Defense, Needs
from fedtd_fast.updates import DenseUpdates, Updates, collect

# On the CPU, more than this is folded even where it fits the budget: one block used again beats fresh pages.
FOLD_ABOVE = 256 * 2**20


class Gatherer:
    """For one round. `attack` is None unless it is active, and `mine` then flags its participants.

    Once updates have been folded, `folded` flags those that went into the mean, which are the finite ones.
    """

    def __init__(self, defense: Defense, attack: Attack | None, round: int, model: Tensor, mine: Tensor | None) -> None:
        self._defense, self._attack, self._round, self._model, self._mine = defense, attack, round, model, mine
        self.folded: Tensor | None = None

    def gather(self, train: Callable[[slice], Updates], sizes: Tensor) -> Updates:
        """As `collect`, except that many updates of which only the mean is needed give that mean, as one row."""
        most = min(FOLD_ABOVE, memory.budget() // 2) if self._model.is_cpu else memory.budget() // 2
        if not self._needs_only_the_mean() or int(sizes.sum()) <= most:
            return collect(train, sizes)
        total = torch.zeros_like(self._model, dtype=torch.float64)
        finite = self._model.new_ones(len(sizes), dtype=torch.bool)
        for block in memory.uneven_blocks(sizes):
            share, finite[block] = _finite_sum(self._tampered(train(block), block), 1 / len(sizes))
            total += share
        self.folded = finite
        return DenseUpdates((total * len(sizes) / finite.sum().clamp(min=1)).float()[None])

    def tampered(self, updates: Updates) -> Updates:
        """What the attack makes of the result of `gather`."""
        return self._tampered(updates, slice(None)) if self.folded is None else updates

    def _tampered(self, updates: Updates, block: slice) -> Updates:
        if self._attack is None or self._mine is None:
            return updates
        return self._attack.tamper(self._round, self._model, updates, self._mine[block])

    def _needs_only_the_mean(self) -> bool:
        """An attack's own hooks may read all updates, as a defense's may."""
        hooks: list[tuple[object, type, str]] = [(self._defense, Defense, "aggregate")]
        hooks += [(self._attack, Attack, name) for name in ("tamper", "forge") if self._attack]
        inherited = (getattr(getattr(own, name), "__func__", None) is getattr(base, name) for own, base, name in hooks)
        return Needs.REPORTS not in self._defense.needs and all(inherited)


def _finite_sum(updates: Updates, weight: float) -> tuple[Tensor, Tensor]:
    """The sum of the finite updates times `weight`, and which they are. A finite sum shows that all of them are."""
    weights = torch.full((len(updates),), weight, device=updates.device)
    total = updates.weighted_sum(weights)
    if not total.isfinite().all():
        weights *= updates.norms().isfinite()
        total = updates.weighted_sum(weights)
    return total, weights > 0
