"""Between a model's flat vector and the kernels' form of it, whose widths are padded to whole vectors of 16."""

import functools
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.ops.network import Activation, Layer, Mixing, Network, Readout

LANES = 16


class Packing:
    """It alone decides the padded layout. `shape` tells the kernels, as `Shape` in csrc/common/network/shape.h."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network, self._units = network, network.stack[0].units
        self.row_width = network.parts * padded(self._units)
        places, layers, self.tail_size = [], [], 0
        for layer in network.stack:
            offsets = {"weight": 0, "norm_weight": 0}
            for role in list(layer.shapes)[layer.number == 1 :]:
                used, size = _places(layer, role)
                places.append(self.tail_size + used)
                offsets[role], self.tail_size = self.tail_size, self.tail_size + size
            layers.append(vars(layer) | offsets | _numbered(layer))
        self._tail_places = torch.cat(places).to(device)
        self.size = network.features * self.row_width + self.tail_size
        readout = get_args(Readout).index(network.readout)
        self.shape = {"layers": layers, "readout": readout, "tail_size": self.tail_size, "dropout": network.dropout}

    def pack(self, models: Tensor) -> dict[str, Any]:
        """M x P as the kernels' fields. W₁ is not copied when it needs no padding."""
        first_size = self._network.features * self._network.row_width
        first, tails = models[:, :first_size], self.pack_tails(models[:, first_size:])
        # A GPU loads 16 bytes at once, from a multiple of 16.
        if self._units % LANES or first.data_ptr() % 16:
            first = functional.pad(first.unflatten(1, (-1, self._units)), (0, -self._units % LANES))
        return {"first_weights": first.contiguous(), "tails": tails}

    def pack_tails(self, tails: Tensor) -> Tensor:
        return tails.new_zeros(*tails.shape[:-1], self.tail_size).index_copy_(-1, self._tail_places, tails)

    def unpack_rows(self, rows: Tensor) -> Tensor:
        """Rows of W₁."""
        if self._units % LANES == 0:
            return rows
        return rows.unflatten(1, (-1, padded(self._units)))[..., : self._units].flatten(1).contiguous()

    def unpack_tails(self, tails: Tensor) -> Tensor:
        return tails.index_select(-1, self._tail_places)


@functools.lru_cache(maxsize=16)
def packing_of(network: Network, device: torch.device) -> Packing:
    return Packing(network, device)


def _places(layer: Layer, role: str) -> tuple[Tensor, int]:
    """Where a parameter's values lie in its padded block, and that block's size."""
    if role != "weight":
        return torch.arange(layer.units), padded(layer.units)
    block = torch.arange(layer.parts * padded(layer.units) * padded(layer.inputs))
    by_part = block.view(layer.parts, padded(layer.units), padded(layer.inputs))
    return by_part[:, : layer.units, : layer.inputs].transpose(0, 1).flatten(), len(block)


def _numbered(layer: Layer) -> dict[str, int]:
    return {"mixing": get_args(Mixing).index(layer.mixing), "activation": get_args(Activation).index(layer.activation)}


def padded(width: int) -> int:
    return -(-width // LANES) * LANES
