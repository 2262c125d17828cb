"""A module's `state_dict`, which is what travels, and the flat vector that defenses work on."""

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fedtd_fast.errors import InputError
from fedtd_fast.flower import arrays
from fedtd_fast.models.layout import Layout


class Weights:
    """The vector holds trainable parameters, then running statistics. The rest of the state, such as frozen parameters
    and BatchNorm's counters, travels too, but only from the server to the clients has it any effect."""

    def __init__(self, module: nn.Module, classes: int) -> None:
        state = module.state_dict()
        if any(nn.parameter.is_lazy(value) for value in state.values()):
            raise InputError("the model has lazy layers: give them their sizes, or call it once first.")
        self.module, self.layout = module, Layout.of(module, classes)
        for entry in self.layout.entries:
            if (dtype := state[entry.name].dtype) != torch.float32:
                raise InputError(f"defenses work in float32, but the model's {entry.name!r} is {dtype}.")
        self._expected = {name: arrays.Expected.like(value) for name, value in state.items()}

    def vector(self) -> Tensor:
        return self.layout.flatten(self.module)

    def record(self, vector: Tensor | None = None) -> ArrayRecord:
        """The module's state, after `vector` is loaded into it."""
        if vector is not None:
            self.layout.load(self.module, vector)
        return ArrayRecord.from_torch_state_dict(self.module.state_dict())

    def load(self, record: ArrayRecord | None) -> None:
        self.module.load_state_dict(self._checked(record))

    def vector_of(self, record: ArrayRecord | None) -> Tensor:
        state = self._checked(record)
        return torch.cat([state[entry.name].flatten() for entry in self.layout.entries])

    def _checked(self, record: ArrayRecord | None) -> dict[str, Tensor]:
        state = arrays.read(record, self._expected, "model")
        arrays.require_finite({entry.name: state[entry.name] for entry in self.layout.entries}, "model")
        for entry in self.layout.entries:
            if entry.is_statistic and entry.name.endswith("var") and (state[entry.name] < 0).any():
                raise InputError(f"the model's {entry.name!r} is a negative variance.")
        return state
