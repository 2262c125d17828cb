"""What torch offers for training the study's ResNet-18: `python bench/resnet_options.py [cuda]`.

Each way finds the gradient of one batch of 64 colour images, on one thread. `error` is its distance from float32's.
"""

import copy
import sys
import time

import torch
from torch import func, nn

from fedtd_fast.models.sample_nets import ResNet18

GROUP, REPEATS = 2, 3


class ChannelsFirst(nn.Module):
    """The same layers without the model's own change of layout."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net.head(self.net.blocks(self.net.stem(x).relu()).mean((2, 3)))


def gradient(net, inputs, labels, bfloat16=False):
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=bfloat16):
        loss = nn.functional.cross_entropy(net(inputs), labels)
    return torch.autograd.grad(loss, [*net.parameters()])


def grouped(net, inputs, labels):
    """Several clients through `vmap`, which makes grouped convolutions."""
    weights, statistics = func.stack_module_state([copy.deepcopy(net) for _ in range(GROUP)])
    plain, batches = ChannelsFirst(net), inputs.expand(GROUP, *inputs.shape).contiguous()

    def loss(weights, statistics, inputs):
        state = {f"net.{name}": value for name, value in (weights | statistics).items()}
        return nn.functional.cross_entropy(func.functional_call(plain, state, inputs), labels)

    def step():
        losses = func.vmap(loss)(weights, statistics, batches)
        return [part[0] for part in torch.autograd.grad(losses.sum(), [*weights.values()])]

    return step


def timed(step):
    started = time.perf_counter()
    result = torch.cat([part.flatten() for part in step()]).cpu()
    return time.perf_counter() - started, result


def main(device="cpu"):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net = ResNet18().build((3, 32, 32), 10).to(device)
    batch, compiled = (torch.randn(64, 3, 32, 32).to(device), torch.randint(10, (64,)).to(device)), torch.compile(net)
    ways = {
        "channels last": lambda: gradient(net, *batch),
        "channels first": lambda: gradient(ChannelsFirst(net), *batch),
        "bfloat16": lambda: gradient(net, *batch, bfloat16=True),
        "in groups": grouped(net, *batch),
        "compiled": lambda: gradient(compiled, *batch),
    }
    expected = timed(ways["channels last"])[1]
    for name, step in ways.items():
        first, found = timed(step)
        best = min(timed(step)[0] for _ in range(REPEATS)) / (GROUP if name == "in groups" else 1)
        error = (found - expected).norm() / expected.norm()
        print(f"{name:15} {1000 * best:6.0f} ms a client, first call {first:5.1f} s, error {error:.1e}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
