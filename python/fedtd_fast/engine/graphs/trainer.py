"""What the native and the torch trainer have in common."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Objective
from fedtd_fast.ops.objectives import Schedule
from fedtd_fast.updates import Updates


@dataclass(frozen=True)
class Lesson:
    """What clients do in one round. `outputs` asks for their trained models' logits, and `hidden` for the units too."""

    seed: int
    round: int
    schedule: Schedule
    objective: Objective | None = None
    outputs: bool = False
    hidden: bool = False


@dataclass(frozen=True)
class Outputs:
    """Without dropout, for the chosen clients' nodes end to end."""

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

    def update_bytes(self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson) -> Tensor:
        """The size of each one's update."""

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        """Random numbers are keyed by `numbers`, which differ from `ids` only if `clients` is part of a federation."""

    def run(self, clients: ClientGraphs, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs: ...
