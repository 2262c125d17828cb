"""How far the global model follows the aggregate: a rate, momentum (FedAvgM) or FedAdam (Reddi et al., ICLR 2021)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast.settings import Positive, ShareBelowOne

State = dict[str, Tensor]
USUAL_RATE_AND_MOMENTUM = {"sgd": (1.0, 0.0), "adam": (0.01, 0.9)}


@dataclass(kw_only=True)
class ServerOptimizer:
    """With Δ the aggregate less the model, `sgd` moves by rate·m, where m ← momentum·m + Δ.

    `adam` moves by rate·m / (√v + ε), where m and v are running means of Δ and Δ². As in the paper, v starts at ε²
    and neither is corrected for its start. None stands for the optimiser's usual value.
    """

    server_optimizer: Literal["sgd", "adam"] = "sgd"
    """How the model follows the aggregate: `sgd`, or `adam`, which is FedAdam (Reddi et al., ICLR 2021) with no bias
    correction."""
    server_rate: Positive | None = None
    """Unset, 1 under `sgd` and 0.01 under `adam`."""
    server_momentum: ShareBelowOne | None = None
    """Unset, 0 under `sgd` and 0.9 under `adam`. Above 0, `sgd` is FedAvgM."""
    server_beta2: ShareBelowOne = 0.99
    """FedAdam's β₂."""
    server_epsilon: Positive = 1e-3
    """FedAdam's ε."""

    @property
    def _rate_and_momentum(self) -> tuple[float, float]:
        rate, momentum = USUAL_RATE_AND_MOMENTUM[self.server_optimizer]
        return self.server_rate or rate, momentum if self.server_momentum is None else self.server_momentum

    @property
    def takes_aggregate(self) -> bool:
        """Whether the aggregate is the new model, as it is by default."""
        return self.server_optimizer == "sgd" and self._rate_and_momentum == (1, 0)

    def stepped(self, model: Tensor, aggregate: Tensor, state: State) -> tuple[Tensor, State]:
        """The new model and state. The state begins empty, and the one given is left as it is."""
        if self.takes_aggregate:
            return aggregate, state
        (rate, momentum), change = self._rate_and_momentum, aggregate - model
        velocity = momentum * state.get("velocity", torch.zeros_like(change))
        if self.server_optimizer == "sgd":
            velocity += change
            return model + rate * velocity, {"velocity": velocity} if momentum else {}
        velocity += (1 - momentum) * change
        squares = self.server_beta2 * state.get("squares", torch.full_like(change, self.server_epsilon**2))
        squares += (1 - self.server_beta2) * change.square()
        step = rate * velocity / (squares.sqrt() + self.server_epsilon)
        return model + step, {"velocity": velocity, "squares": squares}
