"""A `Schedule`'s optimiser in plain torch, for many clients at once."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast.ops.schedule import Moments, Schedule

BETAS, EPSILON = (0.9, 0.999), 1e-8


class Descent:
    """Changes `weights` in place. Row k is client `ids[k]`'s, who starts from its row of `kept` if there is one."""

    def __init__(self, schedule: Schedule, weights: Tensor, ids: Tensor, kept: Moments | None = None) -> None:
        self._schedule, self._weights, self._ids = schedule, weights, ids
        self._kept = kept if schedule.keeps_moments else None
        if self._kept is None:
            self._moments = weights.new_zeros(len(ids), 1 if schedule.optimizer == "sgd" else 2, weights.shape[1])
            self._steps = torch.zeros_like(ids, dtype=torch.int32)
        else:
            self._moments, self._steps = self._kept.values[ids], self._kept.steps[ids]

    @property
    def means(self) -> Tensor:
        """Under SGD these are the velocities, and contiguous."""
        return self._moments[:, 0]

    @cached_property
    def gradients(self) -> Tensor:
        """Room for them, which serves every step."""
        return self._weights.new_empty(self._weights.shape)

    @torch.no_grad()
    def step(self, gradients: Tensor, rate: float, steer: Callable[[Tensor], object] | None = None) -> None:
        """Steps the first `len(gradients)` clients. `steer` may change the gradients once they hold any decay."""
        schedule, count = self._schedule, len(gradients)
        weights, means = self._weights[:count], self.means[:count]
        if schedule.decouples_decay:
            weights.mul_(1 - rate * schedule.weight_decay)
        elif schedule.weight_decay:
            gradients.add_(weights, alpha=schedule.weight_decay)
        if steer:
            steer(gradients)
        if schedule.optimizer == "sgd":
            weights.sub_(torch.add(gradients, means, alpha=schedule.momentum, out=means), alpha=rate)
            return
        squares, steps = self._moments[:count, 1], self._steps[:count].add_(1).double()[:, None]
        means.lerp_(gradients, 1 - BETAS[0])
        squares.mul_(BETAS[1]).addcmul_(gradients, gradients, value=1 - BETAS[1])
        # Both corrections for the zero start go into the denominator, which takes the gradients' place.
        first, second = (1 - beta**steps for beta in BETAS)
        spread = torch.sqrt(squares, out=gradients).mul_((first / second.sqrt()).float())
        weights.addcdiv_(means, spread.add_((EPSILON * first).float()), value=-rate)

    def finish(self) -> None:
        """Stores what the clients keep. One whose training diverged keeps what it had."""
        if self._kept is not None:
            finite = self._moments.flatten(1).isfinite().all(1)
            self._kept.values[self._ids[finite]] = self._moments[finite]
            self._kept.steps[self._ids[finite]] = self._steps[finite]
