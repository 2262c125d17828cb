"""The CNN, MLP and half-width ResNets of Ye et al., "Breaking the Illusion" (IEEE TIFS 2025).

A settings class builds its module from the shape of one input and the number of classes.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.settings import ShareBelowOne, split_commas

Shape = tuple[int, ...]
Width = Annotated[int, Field(ge=1, le=2**16)]


@dataclass
class Mlp:
    hidden: Annotated[tuple[Width, ...], BeforeValidator(split_commas), Field(max_length=100)] = (46, 23)
    """The widths of the hidden layers."""
    dropout: ShareBelowOne = 0.5
    """On the hidden units."""

    def build(self, shape: Shape, classes: int) -> nn.Module:
        widths = (math.prod(shape), *self.hidden, classes)
        memory.require(16 * sum(map(math.prod, itertools.pairwise(widths))), "training an MLP of this model.hidden")
        return MlpNet(widths, self.dropout)


@dataclass
class Cnn:
    def build(self, shape: Shape, classes: int) -> nn.Module:
        if len(shape) != 3 or min(shape[1:]) < 16:
            raise InputError(f"the model 'cnn' needs images of at least 16 x 16, but a sample has shape {shape}.")
        return ConvNet(shape, classes)


@dataclass
class ResNet18:
    """`width` counts the channels of the first stage. The usual ResNets have 64."""

    blocks: ClassVar[Shape] = (2, 2, 2, 2)
    bottleneck: ClassVar[bool] = False

    width: Annotated[int, Field(ge=1, le=256)] = 32
    """The channels of the first stage. The usual ResNets have 64."""

    def build(self, shape: Shape, classes: int) -> nn.Module:
        if len(shape) != 3:
            raise InputError(f"a ResNet needs images, but a sample has shape {shape}.")
        return ResNet(shape[0], classes, self.width, self.blocks, self.bottleneck)


@dataclass
class ResNet34(ResNet18):
    blocks = (3, 4, 6, 3)


@dataclass
class ResNet50(ResNet34):
    bottleneck = True


class MlpNet(nn.Module):
    def __init__(self, widths: Shape, dropout: float) -> None:
        super().__init__()
        self.widths, self.dropout = widths, dropout
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers[0](x.flatten(1))
        for layer in itertools.islice(self.layers, 1, None):
            x = layer(functional.dropout(x, self.dropout, self.training).relu())
        return x


class ConvNet(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(shape[0], 20, 5), nn.Conv2d(20, 50, 5)
        self.fc1 = nn.Linear(50 * math.prod(((side - 4) // 2 - 4) // 2 for side in shape[1:]), 500)
        self.fc2 = nn.Linear(500, classes)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling commutes with ReLU and leaves it a quarter of the work. It is vectorised only with channels last.
        x = _pool(self.conv1(x.to(memory_format=torch.channels_last))).relu()
        x = _pool(self.conv2(x)).relu()
        return self.fc2(self.fc1(x.flatten(1)).relu())


class ResNet(nn.Module):
    def __init__(self, channels: int, classes: int, width: int, blocks: Shape, bottleneck: bool) -> None:
        super().__init__()
        self.stem = _normed_conv(channels, width, 3)
        self.blocks = nn.Sequential()
        channels = width
        for stage, count in enumerate(blocks):
            for index in range(count):
                block = ResidualBlock(channels, width << stage, 2 if stage and not index else 1, bottleneck)
                self.blocks.append(block)
                channels = block.channels
        self.head = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x.to(memory_format=torch.channels_last)).relu()
        return self.head(self.blocks(x).mean((2, 3)))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.channels = 4 * width if bottleneck else width
        if bottleneck:
            convs = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.channels, 1, 1)]
        else:
            convs = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.convs = nn.ModuleList(_normed_conv(*conv) for conv in convs)
        same_shape = stride == 1 and inputs == self.channels
        self.shortcut = nn.Identity() if same_shape else _normed_conv(inputs, self.channels, 1)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        branch = self.convs[0](x)
        for conv in itertools.islice(self.convs, 1, None):
            branch = conv(branch.relu())
        # Not a strided 1 x 1 convolution: with few channels, stored last, torch's backward pass corrupts the heap.
        return (branch + self.shortcut(x[..., :: self.stride, :: self.stride])).relu()


def _pool(x: Tensor) -> Tensor:
    """2 x 2 maxima. `max_pool2d` also records where they were, which only a backward pass needs."""
    if x.requires_grad:
        return functional.max_pool2d(x, 2)
    rows = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def _normed_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))
