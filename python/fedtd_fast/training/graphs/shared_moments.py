"""Lets some clients train by autograd in some rounds, with the moments that the fused trainer keeps for them."""

from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops.fused.packing import packing_of
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.schedule import Moments
from fedtd_fast.training.trainer import Outputs, Trainer, Training
from fedtd_fast.updates import Updates


class WithFusedMoments:
    """`trainer`, but taking moments as the fused trainer lays them out, with padding."""

    def __init__(self, trainer: Trainer, network: Network) -> None:
        self.name, self.update_bytes, self.run = trainer.name, trainer.update_bytes, trainer.run
        self._trainer, self._network = trainer, network

    @property
    def moments_width(self) -> int:
        return packing_of(self._network, torch.device("cpu")).size

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        if (kept := training.moments) is None:
            return self._trainer.train(clients, ids, models, training, numbers)
        packing, shape = packing_of(self._network, ids.device), (len(ids), 2, -1)
        # The fused trainer ignores what a client with no steps holds, which need not be finite.
        padded = kept.values[ids].masked_fill_((kept.steps[ids] == 0)[:, None, None], 0)
        first, tails = padded.split([packing.size - packing.tail_size, packing.tail_size], 2)
        parts = packing.unpack_rows(first.reshape(-1, packing.row_width)), packing.unpack_tails(tails.flatten(0, 1))
        # The other clients' rows are never touched, so they take no memory.
        plain = Moments(padded.new_empty(len(kept.values), 2, self._network.size), kept.steps)
        plain.values[ids] = torch.cat([part.reshape(shape) for part in parts], 2)
        trained = self._trainer.train(clients, ids, models, replace(training, moments=plain), numbers)
        packed = packing.pack(plain.values[ids].flatten(0, 1))
        kept.values[ids] = torch.cat([packed[name].reshape(shape) for name in ("first_weights", "tails")], 2)
        return trained
