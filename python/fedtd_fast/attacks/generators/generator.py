"""The trigger generator: h = ReLU(U·x + a), T = V·h + b, and optionally scores for the trigger's inner edges.

T has s rows of F features per victim. Training needs only its products with thin matrices, so with many victims it is
never formed: T·W = h·(V·W).
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.ops.segments import matmul

EDGE_THRESHOLD = 0.5
Limit = Callable[[Tensor], Tensor]


def pairs(size: int, device: torch.device) -> Tensor:
    """2 x s(s − 1)/2: the possible edges inside a trigger. `links` holds a value for each, in this order."""
    return torch.triu_indices(size, size, 1, device=device)


def linear_layer(inputs: int, *outputs: int, rng: torch.Generator) -> Tensor:
    """Initial weights as in `nn.Linear`, one row per input, with the bias as the last row."""
    return torch.empty(inputs + 1, *outputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=rng)


def initial_weights(features: int, hidden: int, size: int, wired: bool, rng: torch.Generator) -> dict[str, Tensor]:
    encoder = linear_layer(features, hidden, rng=rng)
    weights = {"encoder": encoder[:-1], "encoder_bias": encoder[-1].clone()}
    weights["decoder"] = linear_layer(hidden, size, features, rng=rng)
    return weights | ({"wiring": linear_layer(hidden, size * (size - 1) // 2, rng=rng)} if wired else {})


def cut(scores: Tensor) -> Tensor:
    """1 for the scores above the threshold and 0 for the rest. The backward pass treats this as the identity."""
    return (scores > EDGE_THRESHOLD).float() + (scores - scores.detach())


@dataclass(frozen=True)
class Generated:
    """The triggers of m victims. `hidden` is m x (H + 1), ending in ones for the biases. `limit` is applied to T."""

    hidden: Tensor
    weights: Mapping[str, Tensor]
    limit: Limit | None = None

    @classmethod
    def of(
        cls, inputs: ConstantFeatures, weights: Mapping[str, Tensor], limit: Limit | None, gain: Tensor | float = 1.0
    ) -> "Generated":
        hidden = (inputs.times(weights["encoder"]) + weights["encoder_bias"]).relu() * gain
        return cls(nn.functional.pad(hidden, (0, 1), value=1), weights, limit)

    @functools.cached_property
    def rows(self) -> Tensor:
        """T, as m x s x F."""
        decoder = self.weights["decoder"]
        rows = matmul(self.hidden, decoder.flatten(1)).unflatten(1, decoder.shape[1:])
        return rows if self.limit is None else self.limit(rows)

    @property
    def edge_scores(self) -> Tensor:
        return self.hidden @ self.weights["wiring"]

    def times(self, weight: Tensor) -> Tensor:
        """T·weight, with one row per trigger node."""
        if self.limit is not None or "rows" in vars(self) or len(self.hidden) < weight.shape[1]:
            return matmul(self.rows.flatten(0, 1), weight)
        return (self.hidden @ (self.weights["decoder"] @ weight).flatten(1)).view(-1, weight.shape[1])
