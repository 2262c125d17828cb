"""Perceptrons as plain tensors under a name, so that they can lie among a generator's other weights."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedtd_fast.attacks.generators.generator import linear_layer


def perceptron_weights(name: str, widths: Sequence[int], rng: torch.Generator) -> dict[str, Tensor]:
    """On the CPU. `widths` begins with that of the inputs."""
    sizes = itertools.pairwise(widths)
    return {f"{name}{layer}": linear_layer(inputs, outputs, rng=rng) for layer, (inputs, outputs) in enumerate(sizes)}


def perceptron(values: Tensor, weights: Mapping[str, Tensor], name: str, *, projected: bool = False) -> Tensor:
    """With `projected`, the values have been multiplied by the first layer's weights already."""
    for layer in itertools.takewhile(lambda layer: f"{name}{layer}" in weights, itertools.count()):
        weight = weights[f"{name}{layer}"]
        if layer or not projected:
            values = (values.relu() if layer else values) @ weight[:-1]
        values = values + weight[-1]
    return values


def trainable(weights: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: weight.to(device).requires_grad_() for name, weight in weights.items()}
