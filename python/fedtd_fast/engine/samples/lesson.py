"""What a client's own training in a round has beyond a recipe, and what it keeps for its next round."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.ops.schedule import Moments
from fedtd_fast.training.step import LocalLoss

State = dict[str, Tensor]


@dataclass(frozen=True)
class Lesson:
    """`state` is the task's. The warm-up and personal models have an empty lesson.

    `checked` collects the names of the losses whose gradients have been examined.
    """

    losses: tuple[LocalLoss, ...] = ()
    sent: Mapping[str, Tensor] = field(default_factory=dict)
    state: State = field(default_factory=dict)
    checked: set[str] = field(default_factory=set)

    @property
    def moments(self) -> Moments | None:
        return Moments(self.state["moments"], self.state["moment_steps"]) if "moments" in self.state else None

    def previous(self, clients: Tensor, starts: Tensor) -> Tensor | None:
        """The models that these clients ended their last rounds with, or else their `starts`."""
        if "previous" not in self.state:
            return None
        return self.state["previous"][clients].where(self.state["has_previous"][clients, None], starts)

    def remember(self, clients: Tensor, trained: Tensor) -> None:
        if "previous" in self.state:
            finite = trained.isfinite().all(1)
            self.state["previous"][clients[finite]] = trained[finite]
            self.state["has_previous"][clients[finite]] = True


def state_for_moments(clients: int, width: int, device: torch.device) -> State:
    memory.require(8 * clients * width, "an optimiser whose state every client keeps (see train.optimizer)")
    moments = Moments.zeros(clients, width, device)
    return {"moments": moments.values, "moment_steps": moments.steps}


def state_for_previous(clients: int, model: Tensor) -> State:
    memory.require(4 * clients * len(model), "keeping every client's previous model")
    return {
        "previous": model.new_zeros(clients, len(model)),
        "has_previous": model.new_zeros(clients, dtype=torch.bool),
    }
