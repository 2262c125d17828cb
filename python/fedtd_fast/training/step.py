"""What a loss sees of one step of local training, for many clients at once, on any kind of data."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops.passes import Pass
from fedtd_fast.ops.softmax import diverted

# A share of a client's own gradient. Rounding stays below it where terms that span clients cancel.
LEAK = 1e-4


@dataclass(eq=False, kw_only=True)
class Step(ABC):
    """K clients' rows lie end to end: row i belongs to client `clients[owner[i]]`, and `owner` ascends.

    `logits` and `hidden` come from each client's own model as it stands, with dropout and a gradient. `labels` (int64)
    may be trained on where `train` is set. `number` counts this round's steps from 0. `sent` is what the defense's
    `broadcast` gave, and `cache` is the loss's own, for these clients until the round ends.
    """

    round: int
    number: int
    clients: Tensor
    owner: Tensor
    labels: Tensor
    train: Tensor
    logits: Tensor
    hidden: Tensor
    sent: Mapping[str, Tensor] = field(default_factory=dict)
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

    def _check_rows(self, values: Tensor) -> None:
        if values.shape[:1] != self.owner.shape:
            raise ValueError(
                f"a sum or mean by client needs all {len(self.owner)} rows, but got shape {tuple(values.shape)}. "
                "For some of them, use mean_by_client(values, where=flags)"
            )


class AddsLoss:
    """The hook that defenses and attacks share. With `keeps_previous_model`, the engine offers `step.previous`."""

    keeps_previous_model: ClassVar[bool] = False

    def local_loss(self, step: Step) -> Tensor | None:
        """One value per client, which is added to its cross-entropy. None adds nothing at this step."""
        return None


@dataclass(frozen=True, eq=False)
class LocalLoss:
    """A method's `local_loss`, checked. It is for the clients whose numbers are in `only`, or else for all."""

    method: AddsLoss
    only: Tensor | None = None

    @classmethod
    def of(cls, method: AddsLoss | None, only: Tensor | None = None) -> "LocalLoss | None":
        """None if the method leaves the hook alone."""
        if method is None or type(method).local_loss is AddsLoss.local_loss:
            return None
        # The name is also a natural one for what `objective` returns, which takes four arguments.
        if len(inspect.signature(method.local_loss).parameters) > 1 and callable(getattr(method, "objective", int)()):
            return None
        return cls(method, only)

    @property
    def name(self) -> str:
        return f"{type(self.method).__name__}.local_loss"

    def applies_to(self, numbers: Tensor) -> Tensor:
        """A flag for each of these clients."""
        return torch.ones_like(numbers, dtype=torch.bool) if self.only is None else torch.isin(numbers, self.only)

    def __call__(self, step: Step) -> Tensor | None:
        try:
            value = diverted(self.method.local_loss, step)
        except Exception as error:
            raise InputError(f"{self.name} failed in round {step.round}: {type(error).__name__}: {error}") from error
        if value is None:
            return None
        if not isinstance(value, Tensor) or value.shape != step.clients.shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputError(
                f"{self.name} must return one value per client, of shape ({len(step.clients)},), but returned {found}. "
                "step.mean_by_client turns a value per row into that."
            )
        if not value.requires_grad:
            raise InputError(
                f"{self.name} returned a loss with no gradient, so it would train nothing. Compute it from "
                "step.logits, step.hidden or step.squared_distance, without detach(), item() or argmax(). Return None "
                "to add nothing."
            )
        return value

    def check_clients_apart(self, value: Tensor, step: Step) -> None:
        """By the gradient of the largest client's value."""
        client = int(step.owner.bincount(minlength=1).argmax())
        outputs = [values for values in (step.logits, step.hidden) if values.requires_grad]
        with blaming([self], step.round):
            gradients = torch.autograd.grad(value[client], outputs, retain_graph=True, allow_unused=True)
        sizes = (gradient.abs().sum(1) for gradient in gradients if gradient is not None)
        if any(size[step.owner != client].sum() > LEAK * size.sum() for size in sizes):
            raise InputError(
                f"{self.name} gives a client a value that depends on other clients' rows. Take sums and means with "
                "step.sum_by_client and step.mean_by_client, or train one client at a time with engine=torch."
            )


@contextmanager
def blaming(losses: Sequence[LocalLoss], round: int) -> Iterator[None]:
    """Around a backward pass."""
    try:
        yield
    except RuntimeError as error:
        if not losses:
            raise
        names = " or ".join(loss.name for loss in losses)
        raise InputError(f"the gradient of {names} failed in round {round}: {error}") from error
