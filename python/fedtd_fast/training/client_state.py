"""What clients keep from one round to the next."""

from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops.schedule import Moments
from fedtd_fast.training.hooks import Method
from fedtd_fast.training.trainer import Trainer, Training


class ClientState:
    """Each of `tensors` has a row per client, and they are all that a checkpoint needs."""

    def __init__(self, clients: int, device: torch.device, tensors: dict[str, Tensor] | None = None) -> None:
        self._clients, self._device = clients, device
        self.tensors = {} if tensors is None else tensors

    def with_moments(self, training: Training, trainer: Trainer) -> Training:
        """With the clients' moments, if the optimiser keeps any."""
        if not training.schedule.keeps_moments:
            return training
        if "moments" not in self.tensors:
            what = f"train.optimizer={training.schedule.optimizer}, whose state every client keeps,"
            memory.require(8 * self._clients * trainer.moments_width, what)
            blank = Moments.zeros(self._clients, trainer.moments_width, self._device)
            self.tensors.update(moments=blank.values, moment_steps=blank.steps)
        return replace(training, moments=Moments(self.tensors["moments"], self.tensors["moment_steps"]))

    def local_parameters(self, key: str, method: Method) -> dict[str, Tensor]:
        """Every client's copy of the method's own parameters."""
        if "local_parameters" not in method.hooks:
            return {}
        if not any(name.startswith(f"{key}/") for name in self.tensors):
            name, first = f"{type(method).__name__}.local_parameters", method.local_parameters()
            if not isinstance(first, dict) or not all(isinstance(values, Tensor) for values in first.values()):
                raise InputError(f"{name} must return a dict of tensors, but returned {first!r}.")
            memory.require(4 * self._clients * sum(values.numel() for values in first.values()), name)
            for own, values in first.items():
                copies = values.detach().to(self._device, torch.float32).expand(self._clients, *values.shape)
                self.tensors[f"{key}/{own}"] = copies.clone(memory_format=torch.contiguous_format)
        return {name.removeprefix(f"{key}/"): own for name, own in self.tensors.items() if name.startswith(f"{key}/")}

    def make_room(self, name: str, width: int, why: str) -> None:
        """For `recall` and `keep`."""
        if name not in self.tensors:
            memory.require(4 * self._clients * width, why)
            self.tensors[name] = torch.zeros(self._clients, width, device=self._device)
            self.tensors[f"has_{name}"] = torch.zeros(self._clients, dtype=torch.bool, device=self._device)

    def recall(self, name: str, ids: Tensor, otherwise: Tensor) -> Tensor:
        """The rows that these clients have kept. One that has kept none gets `otherwise`."""
        return self.tensors[name][ids].where(self.tensors[f"has_{name}"][ids, None], otherwise)

    def begin_with(self, name: str, ids: Tensor, first: Tensor) -> None:
        """Gives `first`, one row for all or one each, to those of the clients that have kept none."""
        newcomers = ~self.tensors[f"has_{name}"][ids]
        self.tensors[name][ids[newcomers]] = first[newcomers] if len(first) > 1 else first

    def keep(self, name: str, ids: Tensor, rows: Tensor) -> None:
        """A client whose training diverged keeps what it had."""
        finite = rows.sum(1).isfinite()
        self.tensors[name][ids[finite]] = rows[finite]
        self.tensors[f"has_{name}"][ids[finite]] = True
