"""A minibatch of samples, and the ways in which a client may depart from the usual training on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class SampleBatch:
    """One step's samples for K clients, shuffled, and padded to the same length B."""

    inputs: Tensor  # [K, B, ...]
    labels: Tensor  # [K, B]
    clients: Tensor  # [K]
    sizes: Tensor  # [K]: how many of the B are not padding
    places: Tensor  # [K, B]: where each sample lies in its client's data
    keys: Tensor  # [K, B]: for `data.sample_draws`, new in every epoch

    def first(self, counts: Tensor) -> Tensor:
        """Marks the first `counts[k]` samples of each client."""
        return torch.arange(self.labels.shape[1], device=counts.device) < counts[:, None]

    def replaced(self, chosen: Tensor, inputs: Tensor, label: int) -> "SampleBatch":
        """With the `chosen` samples taken from `inputs` and given `label`."""
        whole = chosen.view(*chosen.shape, *[1] * (inputs.dim() - 2))
        return replace(self, inputs=inputs.where(whole, self.inputs), labels=self.labels.masked_fill(chosen, label))


@dataclass(frozen=True)
class Recipe:
    """How a local training departs from an honest client's. None keeps the honest value.

    `steer(gradients, weights, starts)` changes the gradients in place before a step, and `project(weights, starts)`
    the weights after it. Each has a row of trainable parameters per client. The learning rate falls tenfold after
    each share of the epochs in `drops`. Another `stream` gives other shuffles. With a `momentum`, the optimiser is SGD.
    """

    poison: Callable[[SampleBatch], SampleBatch] | None = None
    steer: Callable[[Tensor, Tensor, Tensor], object] | None = None
    project: Callable[[Tensor, Tensor], object] | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    drops: tuple[float, ...] = ()
    stream: str = "train"
