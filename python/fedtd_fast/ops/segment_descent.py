"""A `Schedule`'s optimiser in one pass over weights of which each client holds its own number of rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedtd_fast.ops import _extension
from fedtd_fast.ops.schedule import Schedule
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.sparse import Sparse


class Projection(NamedTuple):
    """Sparse `features` times the weights, by the clients' `nodes`, and the loss's `gradient` in that product."""

    features: Sparse
    nodes: Segments
    gradient: Tensor


class SegmentDescent:
    """`steps` counts each client's steps, and `moments` has the two of each named tensor. SGD uses only the first.

    `blanks` may offer memory for them.
    """

    def __init__(self, schedule: Schedule, clients: int, device: torch.device) -> None:
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}
        self.steps = self._current = torch.zeros(clients, dtype=torch.long, device=device)
        self.blanks: dict[str, tuple[Tensor, Tensor]] = {}
        self._advanced = 0
        adam, decoupled = schedule.optimizer != "sgd", schedule.decouples_decay
        self._rule = adam, decoupled, schedule.learning_rate, schedule.weight_decay, schedule.momentum

    def resume(self, moments: dict[str, tuple[Tensor, Tensor]], steps: Tensor) -> None:
        self.moments, self.steps = moments, steps.long()

    def advance(self, active: Tensor | None = None) -> None:
        """Begins a step, for the flagged clients or for all."""
        self.steps, self._advanced = self.steps + (1 if active is None else active), self._advanced + 1
        self._current = self.steps if active is None else self.steps * active

    def step(
        self,
        name: str,
        weights: Tensor,
        gradient: Tensor | None,
        rows: Segments,
        pull: tuple[Tensor, Tensor] | None = None,
        projection: Projection | None = None,
    ) -> Tensor | None:
        """Changes `weights` in place. With `pull` (c, anchors), client k's gradient gains c[k]·(weights - anchors).

        With a `projection` it also gains what comes through that, and the result is the product with the new weights.
        """
        if name not in self.moments:
            self.moments[name] = self.blanks.get(name) or (torch.empty_like(weights), torch.empty_like(weights))
            # The kernel reads no moments at a client's first step.
            for moment in self.moments[name] if self._advanced > 1 else ():
                moment.zero_()
        if gradient is not None or projection is None:
            gradient = torch.zeros_like(weights) if gradient is None else gradient.contiguous()
        sizes = rows.ptr, rows.rows, math.prod(weights.shape[1:]), self._current
        arrays = gradient, *(pull or (None, None)), weights, *self.moments[name]
        product: Tensor | None = None
        sparse: list[Tensor | None] = [None] * 9
        if projection is not None:
            features, upstream = projection.features, projection.gradient.contiguous()
            product = torch.empty_like(upstream)
            sparse = [projection.nodes.ptr, *_parts(features), *_parts(features.transposed()), upstream, product]
        _extension.call("segment_descent", *sizes, *self._rule, *arrays, *sparse)
        return product


def _parts(matrix: Sparse) -> tuple[Tensor, Tensor, Tensor]:
    return matrix.pattern.offsets, matrix.pattern.columns, matrix.values
