"""The contract of every trainer, on every kind of data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops import ragged
from fedtd_fast.ops.objectives import FusedObjective, Moments, Schedule
from fedtd_fast.training.phases import Hooks
from fedtd_fast.updates import Updates

# (module, one client's graph, its number, the round) -> a loss that replaces cross-entropy. It needs the loop.
CustomLoss = Callable[[nn.Module, ClientGraphs, int, int], Tensor]
Objective = FusedObjective | CustomLoss


class TaskLoss(Protocol):
    """A loss on some clients' graphs that stands for cross-entropy. It may read the outputs of all nodes."""

    def __call__(self, step: Any) -> Tensor:
        """The sum over the step's clients."""

    def kernel_fields(self, training: "Training") -> dict[str, Any]:
        """The same, as arguments of the fused trainer."""


@dataclass(frozen=True)
class Training:
    """What clients do in one round. `outputs` asks for their trained models' logits, and `hidden` for the units too.

    A loss of the `hooks` may read `previous`, and measures distances from `anchor` if there is one. The rows of
    `previous` and `moments` go by the clients' ids. Another `stream` shuffles samples in another way.
    On graphs, `task_loss(data)` makes the loss of a step, if that is not cross-entropy.
    """

    seed: int
    round: int
    schedule: Schedule
    objective: Objective | None = None
    outputs: bool = False
    hidden: bool = False
    moments: Moments | None = None
    hooks: tuple[Hooks, ...] = ()
    previous: Tensor | None = None
    anchor: Tensor | None = None
    stream: str = "train"
    task_loss: Callable[[Any], TaskLoss] | None = None

    @property
    def hook_names(self) -> set[str]:
        return {name for own in self.hooks for name in own.method.hooks}


@dataclass(frozen=True)
class Outputs:
    """Without dropout, for the chosen clients' rows end to end."""

    logits: Tensor
    hidden: Tensor | None = None

    @staticmethod
    def joined(parts: "Sequence[Outputs]") -> "Outputs":
        if len(parts) == 1:
            return parts[0]
        hidden = [part.hidden for part in parts if part.hidden is not None]
        return Outputs(
            torch.cat([part.logits for part in parts]), torch.cat(hidden) if len(hidden) == len(parts) else None
        )

    @staticmethod
    def in_order(parts: "Sequence[tuple[Tensor, Outputs]]", rows: Tensor) -> "Outputs":
        """Each part comes with its clients' places. `rows` counts each place's rows."""
        joined, places = Outputs.joined([part for _, part in parts]), torch.cat([some for some, _ in parts])
        if (places.diff() > 0).all():
            return joined
        order = ragged.gather(ragged.ptr_of(rows[places]), places.argsort())[0]
        return Outputs(joined.logits[order], None if joined.hidden is None else joined.hidden[order])


class Trainer(Protocol):
    """`ids` picks from `clients`, which is a task's data. `models` has one row for all of them, or one row each."""

    name: str

    @property
    def moments_width(self) -> int:
        """That of the `Moments` that it keeps for each client."""

    def update_bytes(self, clients: Any, ids: Tensor, models: Tensor, training: Training) -> Tensor:
        """The size of each one's update."""

    def train(
        self, clients: Any, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        """Random numbers are keyed by `numbers`, which differ from `ids` only if `clients` is part of a federation."""

    def run(self, clients: Any, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs: ...


def rows_of(models: Tensor, places: Tensor | slice) -> Tensor:
    """Some clients' models, from one row for all or one row each."""
    return models[places] if len(models) > 1 else models
