"""Keeps generated features within the range and the norm of real ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.ops.features import Features


@dataclass(frozen=True)
class Bounds:
    """Each feature's least and greatest value, and the largest Euclidean norm of a row."""

    low: Tensor
    high: Tensor
    radius: Tensor

    @classmethod
    def of(cls, features: Features) -> "Bounds":
        columns, dense = features.columns.long(), features.dense
        has_zero = columns.bincount(minlength=features.width) + len(dense) < features.num_nodes
        start = torch.where(has_zero, 0, torch.inf)
        low = torch.cat([start.scatter_reduce(0, columns, features.values, "amin")[None], dense]).amin(0)
        high = torch.cat([(-start).scatter_reduce(0, columns, features.values, "amax")[None], dense]).amax(0)
        return cls(low, high, features.squared_norms().max().sqrt())

    def __call__(self, rows: Tensor) -> Tensor:
        """Clips each feature, then shrinks long rows towards the point of the range that is nearest to zero."""
        centre = torch.zeros_like(self.low).clamp(self.low, self.high)
        offset = rows.clamp(self.low, self.high) - centre
        room = (self.radius - centre.norm()).clamp(min=1e-12)
        return centre + offset * (room / offset.norm(dim=-1, keepdim=True).clamp(min=room))
