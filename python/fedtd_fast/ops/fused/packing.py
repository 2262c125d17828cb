"""Between a model's flat vector and the kernels' form of it, whose widths are padded to whole vectors of 16."""

import functools

import torch
from torch import Tensor

from fedtd_fast.ops.network import Network

LANES = 16


class Packing:
    """The padded layout is `Shape` in csrc/common/network/args.h."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network = network
        self._hidden_width = padded(network.hidden)
        self.row_width = network.parts * self._hidden_width
        places, self.tail_size = _tail_places(network)
        self._tail_places = places.to(device)

    def pack(self, models: Tensor) -> Tensor:
        """M x P to M x padded P."""
        network, first_size = self._network, self._network.features * self._network.row_width
        packed = models.new_zeros(len(models), network.features * self.row_width + self.tail_size)
        first, tail = packed.split([network.features * self.row_width, self.tail_size], 1)
        rows = models[:, :first_size].unflatten(1, (-1, network.hidden))
        first.unflatten(1, (-1, self._hidden_width))[..., : network.hidden] = rows
        tail[:, self._tail_places] = models[:, first_size:]
        return packed

    def unpack_rows(self, rows: Tensor) -> Tensor:
        """Rows of W₁. Nothing is copied when there was no padding."""
        return rows.unflatten(1, (-1, self._hidden_width))[..., : self._network.hidden].flatten(1).contiguous()

    def unpack_tails(self, tails: Tensor) -> Tensor:
        return tails.index_select(1, self._tail_places)


@functools.lru_cache(maxsize=16)
def packing_of(network: Network, device: torch.device) -> Packing:
    return Packing(network, device)


def _tail_places(network: Network) -> tuple[Tensor, int]:
    """Where each parameter after W₁ lies in the padded tail, and that tail's size."""
    places, size = [], 0
    for name, shape in list(network.shapes.items())[1:]:
        if name == "weight2":
            block = torch.arange(network.parts * padded(network.classes) * padded(network.hidden))
            by_part = block.view(network.parts, padded(network.classes), padded(network.hidden))
            used = by_part[:, : network.classes, : network.hidden].transpose(0, 1).flatten()
        else:
            block = torch.arange(padded(shape[0]))
            used = block[: shape[0]]
        places.append(size + used)
        size += len(block)
    return torch.cat(places), size


def padded(width: int) -> int:
    return -(-width // LANES) * LANES
