"""The contract of the three trainers: fused, batched, and the loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Objective
from fedtd_fast.ops.objectives import Moments, Schedule
from fedtd_fast.training.step import LocalLoss
from fedtd_fast.updates import Updates


@dataclass(frozen=True)
class Lesson:
    """What clients do in one round. `outputs` asks for their trained models' logits, and `hidden` for the units too.

    The fused trainer takes no `losses`, which see `sent` and `previous` (a model for each client). The rows of
    `previous` and `moments` go by the clients' ids.
    """

    seed: int
    round: int
    schedule: Schedule
    objective: Objective | None = None
    outputs: bool = False
    hidden: bool = False
    moments: Moments | None = None
    losses: tuple[LocalLoss, ...] = ()
    sent: Mapping[str, Tensor] = field(default_factory=dict)
    previous: Tensor | None = None


@dataclass(frozen=True)
class Outputs:
    """Without dropout, for the chosen clients' nodes or whole graphs end to end."""

    logits: Tensor
    hidden: Tensor | None = None

    @staticmethod
    def joined(parts: "list[Outputs]") -> "Outputs":
        if len(parts) == 1:
            return parts[0]
        hidden = [part.hidden for part in parts if part.hidden is not None]
        return Outputs(torch.cat([part.logits for part in parts]), torch.cat(hidden) if hidden else None)


class Trainer(Protocol):
    """`ids` picks clients, repeats allowed. `models` has one row for all of them, or one row each."""

    name: str

    @property
    def moments_width(self) -> int:
        """That of the `Moments` that it keeps for each client."""

    def update_bytes(self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson) -> Tensor:
        """The size of each one's update."""

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        """Random numbers are keyed by `numbers`, which differ from `ids` only if `clients` is part of a federation."""

    def run(self, clients: ClientGraphs, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs: ...
