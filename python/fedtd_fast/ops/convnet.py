"""The study's CNN, forward and backward, for a batch of each of several clients. Its reference is `ConvNet`."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedtd_fast.ops import _extension
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.ops.fused.packing import LANES
from fedtd_fast.ops.passes import Pass

FIRST_MAPS, SECOND_MAPS, HIDDEN = 20, 50, 500
# As in csrc/bindings/convnet.cpp.
LONGEST_SIDE, MOST_CHANNELS, MOST_CLASSES, MOST_SAMPLES = 128, 16, 4096, 2**22
# Each block of a GPU has about a megabyte of scratch memory.
GPU_TEAMS = 256


class Tape(NamedTuple):
    """What a forward pass leaves. `hidden` and `logits` are clients x units x samples, padded to whole lanes."""

    sizes: tuple[int, ...]
    workspace: Tensor
    hidden: Tensor
    logits: Tensor
    samples: int

    @property
    def outputs(self) -> Pass:
        return Pass(self.logits.mT[:, : self.samples], self.hidden.mT[:, : self.samples])


class Sgd(NamedTuple):
    learning_rate: float
    momentum: float
    weight_decay: float


def obstacle(shape: tuple[int, ...], classes: int, batch_size: int) -> str | None:
    """Why the kernels cannot take this job, if they cannot."""
    if shape[0] <= MOST_CHANNELS and max(shape[1:]) <= LONGEST_SIDE and classes <= MOST_CLASSES:
        return None if batch_size <= MOST_SAMPLES else f"the fused CNN takes batches of up to {MOST_SAMPLES:,}"
    return (
        f"the fused CNN takes up to {MOST_CHANNELS} channels of {LONGEST_SIDE} x {LONGEST_SIDE} "
        f"and {MOST_CLASSES:,} classes"
    )


class FusedConvNet:
    """Weights are a row for each client, in the order of `ConvNet`'s parameters."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        self._shape, self._classes, self._workspaces = shape, classes, Recycler()

    def bytes_for(self, samples: int) -> int:
        """The working memory of one client that trains on batches of this size."""
        return 4 * int(_extension.call("convnet_floats", (*self._shape, self._classes, 1, max(1, samples), True, 1)))

    def forward(self, weights: Tensor, inputs: Tensor, *, trains: bool = False) -> Tape:
        """`inputs` are clients x samples x an image. Only a pass that `trains` can be taken backward."""
        return self._pass("convnet_forward", weights, inputs, trains)

    @property
    def shows_layers(self) -> bool:
        """At other sides pooling drops some outputs, which the kernels never compute."""
        return not any(side % 4 for side in self._shape[1:])

    def layers(self, weights: Tensor, inputs: Tensor) -> list[Tensor]:
        """Each layer's outputs before pooling and ReLU, as clients x samples x units."""
        (clients, samples), (height, width) = inputs.shape[:2], (side - 4 for side in self._shape[1:])
        first = weights.new_empty(clients, samples, FIRST_MAPS * height * width)
        second = weights.new_empty(clients, samples, SECOND_MAPS * (height // 2 - 4) * (width // 2 - 4))
        hidden = weights.new_empty(clients, HIDDEN, samples + -samples % LANES)
        tape = self._pass("convnet_layers", weights, inputs, False, first, second, hidden)
        return [first, second, *(part.contiguous() for part in (hidden.mT[:, :samples], tape.outputs.logits))]

    def _pass(self, kernel: str, weights: Tensor, inputs: Tensor, trains: bool, *sums: Tensor) -> Tape:
        (clients, samples), device = inputs.shape[:2], weights.device
        groups = -(-samples // LANES)
        teams = GPU_TEAMS if _extension.runs_cuda_sources(device) else torch.get_num_threads()
        sizes = (*self._shape, self._classes, clients, samples, trains, min(teams, clients * groups))
        floats = _extension.call("convnet_floats", sizes)
        workspace = self._workspaces.empty(floats, device=device)
        hidden, logits = (weights.new_empty(clients, units, groups * LANES) for units in (HIDDEN, self._classes))
        inputs = inputs.float().contiguous()
        _extension.call(kernel, sizes, workspace, weights.contiguous(), inputs, hidden, logits, *sums)
        return Tape(sizes, workspace, hidden, logits, samples)

    def backward(
        self, tape: Tape, weights: Tensor, slopes: tuple[Tensor, Tensor | None], out: Tensor, sgd: Sgd | None = None
    ) -> None:
        """Writes the gradients to `out`, given the loss's `slopes` at the logits and perhaps at the hidden units.

        With `sgd`, the weights take that step instead, and `out` holds its velocities.
        """
        at_logits, at_hidden = (None if part is None else _in_lanes(part) for part in slopes)
        arrays = tape.workspace, weights, tape.hidden, at_logits, at_hidden, out
        _extension.call("convnet_backward", tape.sizes, *arrays, sgd is not None, *(sgd or Sgd(0, 0, 0)))


def _in_lanes(slopes: Tensor) -> Tensor:
    return torch.nn.functional.pad(slopes.mT, (0, -slopes.shape[1] % LANES)).contiguous()
