"""The running means and variances of a graph model's BatchNorm layers, which defenses neither see nor set.

Noise or a flipped sign would make a variance negative, and their scale would swamp any distance between updates.
"""

import torch
from torch import Tensor

from fedtd_fast.models.layout import Layout
from fedtd_fast.updates import DenseUpdates, Updates


class RunningStatistics:
    """For a model that has none, every method returns what it is given."""

    def __init__(self, layout: Layout, model: Tensor) -> None:
        self._start, self._stop = layout.without_statistics().size, layout.size
        self._present = model[self._start :]
        self._measured: list[Tensor] = []

    def weights_of(self, model: Tensor) -> Tensor:
        """The trainable part of the global model, whose statistics are from now on those that `complete` adds."""
        self._present = model[self._start :]
        return model[: self._start]

    def complete(self, models: Tensor) -> Tensor:
        if self._start == self._stop:
            return models
        return torch.cat([models.float(), self._present.expand(*models.shape[:-1], -1)], -1)

    def withhold(self, updates: Updates) -> Updates:
        """The updates without their statistics, which are kept for `measured`."""
        if self._start == self._stop:
            return updates
        self._measured.append(self._present + updates.columns(self._start, self._stop))
        return DenseUpdates(updates.columns(0, self._start).contiguous())

    def measured(self) -> Tensor | None:
        """A row for each update withheld from since the last call."""
        rows, self._measured = self._measured, []
        return torch.cat(rows) if rows else None
