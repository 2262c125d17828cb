"""How a client descends: its optimiser, what that keeps between rounds, and the order of its minibatches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.ops import random

Optimizer = Literal["adamw", "adam", "adamw-kept", "adam-kept", "sgd"]
# The sub-stream of a client's key, as in csrc/common/network/draws.h.
_EPOCHS = 2


@dataclass(frozen=True)
class Schedule:
    """`steps` full-batch steps, or on whole graphs so many epochs in minibatches of `batch_size`.

    The optimisers are torch's. `adam` and `sgd` add the decay to the gradient, and `adamw` decouples it. Each starts
    afresh in every round, unless it is `-kept`. Only `sgd` reads `momentum`.
    With `upload="best"` the client returns the epoch with the best validation accuracy, the earliest on a tie.
    """

    steps: int = 5
    optimizer: Optimizer = "adamw"
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    upload: Literal["last", "best"] = "last"
    momentum: float = 0.9
    batch_size: int = 32

    @property
    def keeps_moments(self) -> bool:
        return self.optimizer.endswith("-kept")

    @property
    def decouples_decay(self) -> bool:
        return self.optimizer.startswith("adamw")

    def faster(self, factor: float) -> "Schedule":
        return replace(self, learning_rate=factor * self.learning_rate)


@dataclass(frozen=True)
class Phase:
    """A further stretch of a client's training in a round, with an optimiser of the usual kind that starts afresh."""

    loss: Callable[[Any], Tensor | None] | None = None
    """From a `Step` to one value per client, as `local_loss`. Unset, the task's own loss."""
    epochs: int = 1
    """On nodes, an epoch is one step."""
    parameters: Sequence[str] | Callable[[Any], Iterable[str]] = ("*",)
    """The names of those that it trains, with `*` for any text, or a function from the model's `Layout` to such."""
    rate: float = 1.0
    """A factor on the learning rate."""
    adds_task_loss: bool = False
    """Whether the task's own loss is added to `loss`."""
    restarts: bool = False
    """Whether the optimiser starts afresh in every epoch."""
    full_batch: bool = False
    """On whole graphs, whether an epoch is one step on all of a client's graphs."""


@dataclass(frozen=True)
class Moments:
    """What every client's Adam keeps, which a trainer changes in place. Given none, a `-kept` optimiser starts afresh.

    `values` is clients x 2 x a width that the trainer chooses: the gradient's running mean, then that of its square.
    `steps` (int32) counts each client's steps so far.
    """

    values: Tensor
    steps: Tensor

    @classmethod
    def zeros(cls, clients: int, width: int, device: torch.device) -> "Moments":
        return cls(
            torch.zeros(clients, 2, width, device=device), torch.zeros(clients, dtype=torch.int32, device=device)
        )


def minibatches(client_key: int, epoch: int, count: int, batch_size: int) -> Iterator[Tensor]:
    """One epoch over a client's `count` training graphs, as places among them. It takes a step for each."""
    order = torch.from_numpy(random.permuted(random.derive(client_key, _EPOCHS, epoch), np.arange(count), count))
    return iter(order.split(batch_size) if count else ())


def round_key(seed: int, round: int) -> int:
    """The key from which each client derives its own, by its number, for this round's draws."""
    return seeds.key(seed, "local training", round)


def run_key(seed: int) -> int:
    """The key from which each client derives what it draws only once."""
    return seeds.key(seed, "local training")
