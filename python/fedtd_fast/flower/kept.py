"""What a client keeps between rounds, in Flower's `context.state`: its optimiser's moments and its last model."""

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops.schedule import Moments

MOMENTS, PREVIOUS = "fedtd-fast-moments", "fedtd-fast-previous"


class Kept:
    def __init__(self, state: RecordDict | None, device: torch.device) -> None:
        if not isinstance(state, RecordDict | None):
            raise InputError(f"state must be the RecordDict `context.state`, but got a {type(state).__name__}.")
        self.state, self._device = state, device

    def moments(self, width: int) -> Moments:
        found = self._read(MOMENTS, "this optimiser keeps its moments")
        return Moments(**found) if found else Moments.zeros(1, width, self._device)

    def previous(self, received: Tensor) -> Tensor:
        """As a matrix of one row."""
        return self._read(PREVIOUS, "the defense's loss keeps the client's model").get("model", received)[None]

    def store(self, name: str, tensors: dict[str, Tensor]) -> None:
        assert self.state is not None
        self.state[name] = ArrayRecord.from_torch_state_dict(tensors)

    def _read(self, name: str, why: str) -> dict[str, Tensor]:
        if self.state is None:
            raise InputError(f"{why} between rounds: give GraphClient(..., state=context.state).")
        record = self.state.array_records.get(name)
        return {key: value.to(self._device) for key, value in record.to_torch_state_dict().items()} if record else {}
