"""Adam as the published attacks use it, with its state in plain tensors that a checkpoint can hold."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

RATE = 0.01
DECAY = 5e-4


def descend(loss: Tensor, weights: Mapping[str, Tensor], moments: dict[str, Tensor], rate: float = RATE) -> None:
    """One step in place, on those of the weights that affect `loss`. `moments` starts empty."""
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    used = {name: part.contiguous() for name, part in zip(weights, gradients, strict=True) if part is not None}
    for name, gradient in used.items():
        if f"{name}.steps" not in moments:
            moments[f"{name}.mean"], moments[f"{name}.square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
            moments[f"{name}.steps"] = gradient.new_zeros(())
    means, squares, steps = ([moments[f"{name}.{part}"] for name in used] for part in ("mean", "square", "steps"))
    adam(
        [weights[name].detach() for name in used],
        list(used.values()),
        means,
        squares,
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=rate,
        weight_decay=DECAY,
        eps=1e-8,
        maximize=False,
    )
