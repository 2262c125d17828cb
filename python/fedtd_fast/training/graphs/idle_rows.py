"""The rows of the first weights whose features a client lacks. They change alike on all clients, and so only once here.

Weight decay moves them. So does a loss on the distance from the received model, if it pulls on every client alike.
"""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast.models.batched.inputs import AllRowsNeeded
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.schedule import Schedule
from fedtd_fast.ops.segment_descent import SegmentDescent
from fedtd_fast.ops.segments import Segments


class IdleRows:
    """`starts` has each matrix of `by_feature`, with a row per feature. The first group to train sets their course."""

    def __init__(self, layout: Layout, by_feature: Mapping[str, bool], model: Tensor, schedule: Schedule) -> None:
        own = layout.split(model)
        self.starts = {name: (own[name].T if turned else own[name]).contiguous() for name, turned in by_feature.items()}
        self._schedule, self._descent = schedule, SegmentDescent(schedule, 1, model.device)
        self._pulls: list[float] = []
        self._squares: list[Tensor] = []

    def follow(self, step: int, pulls: Tensor | None) -> None:
        """At this step, client k's gradient gains `pulls[k]`·(weights - received)."""
        least, most = (0.0, 0.0) if pulls is None else map(float, pulls.aminmax())
        if step == len(self._pulls):
            self._pulls.append(least)
        if not least == most == self._pulls[step]:
            raise AllRowsNeeded

    @property
    def is_pulled(self) -> bool:
        return any(self._pulls)

    def squares(self, steps: int) -> Tensor:
        """Per feature, the squared distance that its rows have moved in so many steps, at least one, as float64."""
        self._take(steps)
        return self._squares[steps - 1]

    @cached_property
    def ends(self) -> dict[str, Tensor]:
        schedule = self._schedule
        if schedule.decouples_decay and not self.is_pulled:
            shrink = (1 - schedule.learning_rate * schedule.weight_decay) ** schedule.steps
            return {name: start * shrink for name, start in self.starts.items()}
        self._take(schedule.steps)
        return self._weights

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        return {name: start.clone() for name, start in self.starts.items()}

    def _take(self, steps: int) -> None:
        for step in range(len(self._squares), steps):
            self._descent.advance()
            for name, weights in self._weights.items():
                pull = weights.new_tensor(self._pulls[step : step + 1] or [0.0]), self.starts[name]
                everything = Segments(torch.tensor([0, len(weights)], device=weights.device))
                self._descent.step(name, weights, None, everything, pull)
            gaps = [(weights - self.starts[name]).square_().sum(1) for name, weights in self._weights.items()]
            self._squares.append(torch.stack(gaps).sum(0, dtype=torch.float64))
