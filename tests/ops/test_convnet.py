"""The fused CNN against autograd in float64, with batches either side of a group of 16 and of a panel of 64."""

import math
import random

import pytest
import torch
from torch import nn

from fedtd_fast.ops.convnet import FusedConvNet, Sgd


def textbook(shape, classes):
    convs = [(nn.Conv2d(*pair, 5), nn.ReLU(), nn.MaxPool2d(2)) for pair in ((shape[0], 20), (20, 50))]
    features = 50 * math.prod(((side - 4) // 2 - 4) // 2 for side in shape[1:])
    dense = nn.Linear(features, 500), nn.ReLU(), nn.Linear(500, classes)
    return nn.Sequential(*convs[0], *convs[1], nn.Flatten(), *dense)


def case(shape, classes, clients, samples):
    """Each client's module, their weights, images, and slopes at the logits and the hidden units."""
    torch.manual_seed(0)
    nets = [textbook(shape, classes) for _ in range(clients)]
    weights = torch.stack([nn.utils.parameters_to_vector(net.parameters()) for net in nets]).detach()
    return nets, weights, *(torch.randn(clients, samples, *rest) for rest in (shape, [classes], [500]))


def passes(shape, classes, weights, inputs, *slopes):
    fused, gradients = FusedConvNet(shape, classes), torch.full_like(weights, torch.nan)
    tape = fused.forward(weights, inputs, trains=True)
    fused.backward(tape, weights, slopes, gradients)
    return tape.outputs, gradients


@torch.no_grad()
def is_smooth(net, inputs):
    """Marks the images for which no ReLU or maximum is so close that rounding decides it. Exact ties are alike."""
    margins, x = [], inputs.double()
    for layer in net.double():
        if isinstance(layer, nn.ReLU):
            margins.append(x.abs().flatten(1))
        elif isinstance(layer, nn.MaxPool2d):
            best, second = x.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4).topk(2).values.unbind(4)
            margins.append((best - second).where(best - second > 1e-12, 1).flatten(1))
        x = layer(x)
    return torch.cat(margins, 1).amin(1) > 3e-6


def check(device, shape, classes, clients, samples, background=False):
    nets, weights, inputs, at_logits, at_hidden = case(shape, classes, clients, samples)
    if background:
        inputs[..., :14, :] = -0.4
    smooth = torch.stack([*map(is_smooth, nets, inputs)])[..., None]
    assert smooth.float().mean() > 0.5
    at_logits, at_hidden = at_logits * smooth, at_hidden * smooth
    outputs, gradients = passes(shape, classes, *(part.to(device) for part in (weights, inputs, at_logits, at_hidden)))
    for client, net in enumerate(nets):
        hidden = net[:-1](inputs[client].double())
        logits = net[-1](hidden)
        expected = torch.autograd.grad((logits, hidden), [*net.parameters()], (at_logits[client], at_hidden[client]))
        ours = outputs.logits[client], outputs.hidden[client], *gradients[client].split([*map(torch.numel, expected)])
        for own, theirs in zip(ours, (logits, hidden, *expected), strict=True):
            error = float((own.cpu().flatten() - theirs.detach().flatten()).abs().max() / theirs.detach().abs().max())
            assert error < 1e-4


def test_gradients_on_every_device(device):
    check(device, (2, 16, 21), 7, clients=2, samples=17)


@pytest.mark.parametrize(("shape", "classes", "samples"), [((1, 28, 28), 10, 65), ((3, 32, 37), 62, 3)])
def test_gradients_on_every_instruction_set(instruction_set, shape, classes, samples):
    check("cpu", shape, classes, 1, samples)


@pytest.mark.native
@pytest.mark.parametrize("seed", range(4))
def test_gradients_at_any_size(seed):
    draw = random.Random(seed)
    shape = draw.randint(1, 4), draw.randint(16, 40), draw.randint(16, 40)
    check("cpu", shape, draw.choice([1, 2, 5, 17]), draw.randint(1, 2), draw.choice([1, 15, 16, 33, 48]))


@pytest.mark.parametrize(("shape", "samples"), [((1, 16, 24), 17), ((2, 28, 20), 3)])
def test_each_layers_outputs_are_those_of_torch(device, shape, samples):
    nets, weights, inputs, *_ = case(shape, 3, 2, samples)
    layers = FusedConvNet(shape, 3).layers(weights.to(device), inputs.to(device))
    for layer, end in zip(layers, (1, 4, 8, 10), strict=True):
        expected = torch.stack([net[:end](own).flatten(1) for net, own in zip(nets, inputs, strict=True)])
        torch.testing.assert_close(layer.cpu(), expected, atol=1e-4, rtol=0)


def test_a_plain_background_whose_maxima_tie_counts_once():
    check("cpu", (1, 28, 28), 10, 1, 4, background=True)


def test_the_kernels_own_steps_are_those_of_sgd(device):
    _, start, inputs, slopes, _ = case((1, 16, 16), 3, 1, 2)
    fused, sgd = FusedConvNet((1, 16, 16), 3), Sgd(0.01, 0.9, 0.1)
    weights, inputs, slopes = (part.to(device, copy=True) for part in (start, inputs, slopes))
    velocities, optimiser = torch.randn_like(start), torch.optim.SGD([start], sgd[0], sgd[1], weight_decay=sgd[2])
    optimiser.state[start]["momentum_buffer"], velocities = velocities, velocities.to(device, copy=True)
    start.grad = passes((1, 16, 16), 3, weights, inputs, slopes, None)[1].cpu()
    optimiser.step()
    fused.backward(fused.forward(weights, inputs, trains=True), weights, (slopes, None), velocities, sgd)
    torch.testing.assert_close((weights.cpu(), velocities.cpu()), (start, optimiser.state[start]["momentum_buffer"]))


@pytest.mark.native
def test_neither_threads_nor_training_change_a_bit(at_thread_counts):
    _, weights, inputs, *slopes = case((1, 20, 20), 4, 2, 40)
    at_thread_counts(lambda: passes((1, 20, 20), 4, weights, inputs, *slopes)[1])
    logits = passes((1, 20, 20), 4, weights, inputs, *slopes)[0].logits
    assert torch.equal(FusedConvNet((1, 20, 20), 4).forward(weights, inputs).outputs.logits, logits)


def test_a_weight_that_is_not_a_number_reaches_the_logits():
    _, weights, inputs, *_ = case((1, 16, 16), 3, 4, 2)
    weights[[0, 1, 2], [0, 600, 26_000]] = torch.nan
    logits = FusedConvNet((1, 16, 16), 3).forward(weights, inputs).outputs.logits
    assert logits[:3].isnan().all() and logits[3].isfinite().all()


@pytest.mark.native
def test_arrays_of_other_sizes_are_refused():
    _, weights, inputs, slopes, _ = case((1, 16, 16), 3, 1, 2)
    fused = FusedConvNet((1, 16, 16), 3)
    for call in (
        lambda: fused.forward(weights[:, 1:], inputs),
        lambda: FusedConvNet((1, 17, 16), 3).layers(weights, torch.zeros(1, 2, 1, 17, 16)),
        lambda: fused.forward(weights, inputs[..., 1:]),
        lambda: FusedConvNet((1, 15, 16), 3).forward(weights, inputs[..., 1:, :]),
        lambda: fused.backward(fused.forward(weights, inputs), weights, (slopes, None), weights.clone()),
        lambda: passes((1, 16, 16), 3, weights, inputs, slopes[..., 1:], None),
    ):
        with pytest.raises(ValueError, match="convnet"):
            call()
