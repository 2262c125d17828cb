"""An image or table federation as one value: every client's samples lie end to end in flat arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fedtd_fast.data import copies
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged


@dataclass(frozen=True, eq=False)
class ClientSamples:
    """Client k owns the samples `ptr[k]` to `ptr[k + 1] - 1`.

    `inputs` is `(raw - mean) / std`, where raw pixels run from 0 to 1 and raw columns are in the table's own units.
    """

    inputs: Tensor  # float32 [n, channels, height, width] or [n, columns]
    labels: Tensor  # int64 [n]
    ptr: Tensor  # int64 [K + 1]
    index: Tensor  # int64 [n]: the place of each sample in the published training set
    noise: Tensor  # float32 [K]: the deviation of the Gaussian noise that a trainer adds to `inputs` at every read
    mean: Tensor  # float32 [channels, 1, 1] or [columns]
    std: Tensor  # shaped like `mean`
    columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.ptr) - 1

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    def owners(self) -> Tensor:
        """The client of each sample."""
        return ragged.owners(self.ptr)

    def select(self, clients: Tensor) -> "ClientSamples":
        """The chosen clients, in that order."""
        rows, ptr = ragged.gather(self.ptr, clients)
        parts = self.inputs[rows], self.labels[rows], ptr, self.index[rows], self.noise[clients]
        return ClientSamples(*parts, self.mean, self.std, self.columns)

    def normalize(self, raw: Tensor) -> Tensor:
        return (raw - self.mean) / self.std

    def originals(self) -> Tensor:
        """`index`, but copies of a sample all have the least of theirs. A draw keyed by it keeps them together."""
        first = torch.from_numpy(copies.first_rows(self.inputs.cpu().numpy())).to(self.device)
        return self.index.scatter_reduce(0, first, self.index, "amin")[first]

    def to(self, device: torch.device | str) -> "ClientSamples":
        moved: dict[str, Any] = {name: part.to(device) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **moved)


def no_edge_cases() -> tuple[Tensor, Tensor]:
    raise InputError("edge-case images exist only for the datasets cifar10 and cinic10.")


@dataclass(frozen=True, eq=False)
class SampleFederation:
    """A dataset dealt to clients, with a test set that no client holds.

    `edge_cases()` reads the rare training and test images, normalised like `clients.inputs`. `augment` asks the trainer
    for random crops (padding 4) and flips. The fields after it are as in `GraphFederation`.
    """

    kind: Literal["image", "table"]
    clients: ClientSamples
    test_inputs: Tensor
    test_labels: Tensor
    classes: int
    augment: bool = False
    edge_cases: Callable[[], tuple[Tensor, Tensor]] = no_edge_cases
    fingerprint: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    client_names: tuple[str, ...] = ()
