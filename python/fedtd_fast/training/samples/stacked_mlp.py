"""The MLP's gradients for many clients at once, by batched matrix products and a backward pass written by hand.

A small client's step costs far less than the calls that make it, so a group of clients shares those calls.
"""

import torch
from torch import Tensor

from fedtd_fast.data import sample_draws
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.sample_nets import MlpNet
from fedtd_fast.ops.passes import Pass
from fedtd_fast.training.samples.losses import Slopes
from fedtd_fast.training.samples.recipe import SampleBatch


def dropout_factors(net: MlpNet, keys: Tensor) -> tuple[Tensor, ...]:
    """For each hidden layer, what its units are multiplied by: 0, or 1 over the share that is kept."""
    hidden = net.widths[1:-1]
    kept = sample_draws.uniform(keys, "dropout", sum(hidden)).ge_(net.dropout)
    return kept.div_(1 - net.dropout).split(list(hidden), -1)


def run(layout: Layout, models: Tensor, inputs: Tensor) -> Pass:
    """Every model's outputs without dropout, for flat inputs that all share, or for a row of them each."""
    own, units = list(layout.split(models).values()), inputs
    for layer, (matrix, bias) in enumerate(zip(own[::2], own[1::2], strict=True)):
        hidden = units.relu() if layer else units
        units = hidden @ matrix.mT + bias[:, None]
    return Pass(units, hidden)


def gradients(net: MlpNet, layout: Layout, weights: Tensor, batch: SampleBatch, loss: Slopes, out: Tensor) -> None:
    """Row k of `out` becomes the gradient of the loss of row k of the batch, at row k of `weights`."""
    own, results = list(layout.split(weights).values()), list(layout.split(out).values())
    matrices, biases = own[::2], own[1::2]
    slopes = dropout_factors(net, batch.keys)

    inputs = [batch.inputs.flatten(2)]
    for matrix, bias, slope in zip(matrices, biases, slopes, strict=False):
        units = torch.bmm(inputs[-1], matrix.mT).add_(bias[:, None]).relu_()
        inputs.append(units.mul_(slope))
        slope.mul_(units.sign())

    logits = torch.bmm(inputs[-1], matrices[-1].mT).add_(biases[-1][:, None])
    errors, at_hidden = loss(batch, Pass(logits, inputs[-1]), len(inputs) > 1)
    for layer in reversed(range(len(matrices))):
        results[2 * layer].copy_(torch.bmm(errors.mT, inputs[layer]))
        results[2 * layer + 1].copy_(errors.sum(1))
        if layer:
            errors = torch.bmm(errors, matrices[layer])
            if at_hidden is not None and layer == len(matrices) - 1:
                errors += at_hidden
            errors *= slopes[layer - 1]
