"""What a loss sees of one step of local training, for many clients at once, on any kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.ops import ragged
from fedtd_fast.ops.passes import Pass
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.softmax import undiverted


@dataclass(eq=False, kw_only=True)
class Step(ABC):
    """K clients' rows lie end to end: row i belongs to client `clients[owner[i]]`, and `owner` ascends.

    `logits` and `hidden` come from each client's own model as it stands, with dropout and a gradient. `labels` (int64)
    may be trained on where `train` is set. `phase` is 0 in the usual training, and `number` counts the phase's steps
    from 0. `sent` is what the defense's `broadcast` gave, and `own` has the K copies of each of its `local_parameters`.
    `cache` is the loss's own, for these clients until the round ends.
    """

    round: int
    number: int
    clients: Tensor
    owner: Tensor
    labels: Tensor
    train: Tensor
    logits: Tensor
    hidden: Tensor
    phase: int = 0
    sent: Mapping[str, Tensor] = field(default_factory=dict)
    own: Mapping[str, Tensor] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict)

    @property
    @abstractmethod
    def received(self) -> Pass:
        """The outputs of the model that each client began the round with, without dropout or gradient."""

    @property
    @abstractmethod
    def previous(self) -> Pass:
        """The same for the model that each client ended its last round with. In its first, that is `received`."""

    @property
    @abstractmethod
    def squared_distance(self) -> Tensor:
        """Per client, the squared distance of its trainable parameters from the received ones, with a gradient."""

    def sum_by_client(self, values: Tensor) -> Tensor:
        """Rows x ... to K x ..."""
        self._check_rows(values)
        values = values if values.is_floating_point() else values.float()
        return values.new_zeros(len(self.clients), *values.shape[1:]).index_add(0, self.owner, values)

    def mean_by_client(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Over each client's rows, or those that `where` flags. A client with none gets 0."""
        self._check_rows(values)
        shape = (-1, *[1] * (values.dim() - 1))
        if where is None:
            where = torch.ones_like(self.train)
        else:
            self._check_rows(where)
            values = values.where(where.view(shape), 0)
        return self.sum_by_client(values) / self.sum_by_client(where).clamp(min=1).view(shape)

    @undiverted
    def matmul_by_client(self, values: Tensor, matrices: Tensor) -> Tensor:
        """Each row of `values` (rows x n) times its own client's matrix (K x n x m)."""
        self._check_rows(values)
        if values.dim() != 2 or matrices.shape[:-1] != (len(self.clients), values.shape[1]):
            raise ValueError(f"cannot multiply rows of shape {tuple(values.shape)} by {tuple(matrices.shape)}")
        rows = Segments(ragged.ptr_of(self.owner.bincount(minlength=len(self.clients))))
        return rows.matmul(values.float(), matrices.float())

    def _check_rows(self, values: Tensor) -> None:
        if values.shape[:1] != self.owner.shape:
            raise ValueError(
                f"a sum or mean by client needs all {len(self.owner)} rows, but got shape {tuple(values.shape)}. "
                "For some of them, use mean_by_client(values, where=flags)"
            )


@dataclass(frozen=True, eq=False)
class Stepped:
    """K clients' models after a step of their optimiser. Changes to `weights`, made in place, are kept.

    `weights` and `received` have a row of trainable parameters for each of `clients`, laid out as `setup.layout` says.
    """

    round: int
    phase: int
    number: int
    clients: Tensor
    weights: Tensor
    received: Tensor
