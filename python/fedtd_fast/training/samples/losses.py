"""The loss of a group of clients, as its slopes at the model's outputs. A trainer takes them back to the weights.

Autograd so sees only what a `local_loss` itself computes, whichever way the model's own gradients are found.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.engine.samples.lesson import Lesson
from fedtd_fast.errors import InputError
from fedtd_fast.ops.passes import NOT_KEPT, Pass
from fedtd_fast.training.samples.recipe import Batch
from fedtd_fast.training.step import LocalLoss, Step, blaming

# (a batch, its K x B outputs, whether the hidden units depend on the weights) -> the loss's slopes at those outputs
Slopes = Callable[[Batch, Pass, bool], tuple[Tensor, Tensor | None]]


@dataclass(eq=False)
class GroupLoss:
    """`weights` are the trainable ones as they change, and `starts` whole models. `run(models, inputs)` gives each
    model's outputs for its row of inputs. `offsets` and `class_weights` are K x classes."""

    lesson: Lesson
    round: int
    weights: Tensor
    starts: Tensor
    run: Callable[[Tensor, Tensor], Pass]
    offsets: Tensor | None = None
    class_weights: Tensor | None = None
    steps: int = 0
    _caches: dict[LocalLoss, dict[Any, Any]] = field(default_factory=dict)
    _distance_slopes: Tensor | None = None

    def slopes(self, batch: Batch, outputs: Pass, hidden_trains: bool) -> tuple[Tensor, Tensor | None]:
        count, real = len(batch.clients), batch.first(batch.sizes)
        errors = (outputs.logits if self.offsets is None else outputs.logits + self.offsets[:count, None]).softmax(2)
        errors.scatter_add_(2, batch.labels[..., None], errors.new_full((*batch.labels.shape, 1), -1))
        shares = real / batch.sizes[:, None]
        if self.class_weights is not None:
            shares *= self.class_weights[:count].gather(1, batch.labels)
        errors.mul_(shares[..., None])
        if not self.lesson.losses:
            return errors, None
        at_logits, at_hidden = self._added_slopes(batch, outputs, real.flatten().nonzero().flatten(), hidden_trains)
        return errors if at_logits is None else errors.add_(at_logits), at_hidden

    def add_distance_gradients(self, gradients: Tensor) -> None:
        """After `slopes`: the part of the gradient that does not pass through the outputs."""
        if self._distance_slopes is not None:
            gradients.addcmul_(self.moved(), 2 * self._distance_slopes[:, None])

    def moved(self) -> Tensor:
        return self.weights - self.starts[:, : self.weights.shape[1]]

    @torch.enable_grad()
    def _added_slopes(self, batch: Batch, outputs: Pass, rows: Tensor, hidden_trains: bool) -> list[Tensor | None]:
        logits, hidden = outputs.logits.detach().requires_grad_(), outputs.hidden.detach().requires_grad_(hidden_trains)
        step = SampleStep(
            round=self.round,
            number=self.steps,
            clients=batch.clients,
            owner=rows // batch.labels.shape[1],
            labels=_real(batch.labels, rows),
            train=torch.ones_like(rows, dtype=torch.bool),
            logits=_real(logits, rows),
            hidden=_real(hidden, rows),
            sent=self.lesson.sent,
            inputs=_real(batch.inputs, rows),
            _group=self,
            _batch=batch,
            _rows=rows,
        )
        self.steps += 1
        values = [value.sum() for loss in self.lesson.losses if (value := self._own_loss(loss, step)) is not None]
        leaves = [leaf for leaf in (logits, hidden, vars(step).get("squared_distance")) if leaf is not None]
        if values:
            with blaming(self.lesson.losses, self.round):
                torch.autograd.backward(values, inputs=[leaf for leaf in leaves if leaf.requires_grad])
            if all(leaf.grad is None for leaf in leaves):
                names = " or ".join(loss.name for loss in self.lesson.losses)
                raise InputError(f"{names} returned a loss with no gradient for the model, so it would train nothing.")
        self._distance_slopes = leaves[2].grad if len(leaves) > 2 else None
        return [logits.grad, hidden.grad]

    def _own_loss(self, loss: LocalLoss, step: Step) -> Tensor | None:
        step.cache = self._caches.setdefault(loss, {})
        value = loss(step)
        if value is not None and len(step.clients) > 1 and loss.name not in self.lesson.checked:
            self.lesson.checked.add(loss.name)
            loss.check_clients_apart(value, step)
        return value


@dataclass(eq=False, kw_only=True)
class SampleStep(Step):
    """A row for each sample of the step's minibatches, all of which train. `inputs` are as the model took them."""

    inputs: Tensor
    _group: GroupLoss
    _batch: Batch
    _rows: Tensor

    @functools.cached_property
    def received(self) -> Pass:
        return self._outputs_of(self._group.starts)

    @functools.cached_property
    def previous(self) -> Pass:
        if (models := self._group.lesson.previous(self.clients, self._group.starts)) is None:
            raise InputError(NOT_KEPT)
        return self._outputs_of(models)

    @functools.cached_property
    def squared_distance(self) -> Tensor:
        return self._group.moved().square_().sum(1).requires_grad_()

    @torch.no_grad()
    def _outputs_of(self, models: Tensor) -> Pass:
        return Pass(*(_real(part, self._rows) for part in self._group.run(models, self._batch.inputs)))


def _real(padded: Tensor, rows: Tensor) -> Tensor:
    flat = padded.flatten(0, 1)
    return flat if len(rows) == len(flat) else flat.index_select(0, rows)
