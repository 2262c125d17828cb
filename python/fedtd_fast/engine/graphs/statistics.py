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
        self._measured: dict[int, Tensor] = {}

    def weights_of(self, model: Tensor) -> Tensor:
        """The trainable part of the global model, whose statistics are from now on those that `complete` adds."""
        self._present = model[self._start :]
        return model[: self._start]

    def complete(self, models: Tensor) -> Tensor:
        if self._start == self._stop:
            return models
        return torch.cat([models.float(), self._present.expand(*models.shape[:-1], -1)], -1)

    def withhold(self, ids: Tensor, updates: Updates) -> Updates:
        """The updates without their statistics, which are kept for `adopt`."""
        if self._start == self._stop:
            return updates
        self._measured.update(zip(ids.tolist(), self._present + updates.columns(self._start, self._stop), strict=True))
        return DenseUpdates(updates.columns(0, self._start).contiguous())

    def adopt(self, aggregate: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
        """With the mean of what the clients `ids` measured, by the defense's weights if it has any."""
        if self._start == self._stop:
            return aggregate
        measured = torch.stack([self._measured[client] for client in ids.tolist()]).double()
        shares = measured.new_ones(len(ids)) if weights is None else weights.to(measured)
        usable = measured.isfinite().all(1) & (shares > 0)
        mean = (shares[usable] / shares[usable].sum()) @ measured[usable] if usable.any() else self._present
        return torch.cat([aggregate, mean.float()])
