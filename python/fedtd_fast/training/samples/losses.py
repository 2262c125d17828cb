"""The loss of a group of clients, as its slopes at the model's outputs. A trainer takes them back to the weights.

Autograd so sees only what a `local_loss` itself computes, whichever way the model's own gradients are found.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops.passes import NOT_KEPT, Pass
from fedtd_fast.training.own_losses import blaming
from fedtd_fast.training.phases import GroupHooks, PlannedPhase
from fedtd_fast.training.samples.recipe import SampleBatch
from fedtd_fast.training.step import Step
from fedtd_fast.training.trainer import Training

# (a batch, its K x B outputs, whether the hidden units depend on the weights) -> the loss's slopes at those outputs
Slopes = Callable[[SampleBatch, Pass, bool], tuple[Tensor, Tensor | None]]


@dataclass(eq=False)
class GroupLoss:
    """Of one phase. `weights` are the trainable ones as they change, and `received` whole models.

    `run(models, inputs)` gives each model's outputs for its row of inputs. `offsets` and `class_weights` are K x
    classes. `own_gradients` are those of the methods' own parameters at the latest step.
    """

    training: Training
    planned: PlannedPhase
    hooks: GroupHooks
    weights: Tensor
    received: Tensor
    run: Callable[[Tensor, Tensor], Pass]
    offsets: list[Tensor] = field(default_factory=list)
    class_weights: list[Tensor] = field(default_factory=list)
    steps: int = 0
    own_gradients: Sequence[Tensor | None] = ()
    _distance_slopes: Tensor | None = None

    def slopes(self, batch: SampleBatch, outputs: Pass, hidden_trains: bool) -> tuple[Tensor, Tensor | None]:
        count, real = len(batch.clients), batch.first(batch.sizes)
        errors = sum((offsets[:count, None] for offsets in self.offsets), outputs.logits).softmax(2)
        errors.scatter_add_(2, batch.labels[..., None], errors.new_full((*batch.labels.shape, 1), -1))
        shares = real / batch.sizes[:, None]
        for weights in self.class_weights:
            shares *= weights[:count].gather(1, batch.labels)
        errors = errors.mul_(shares[..., None]) if self.planned.has_task_loss else errors.zero_()
        if not self.planned.losses:
            return errors, None
        at_logits, at_hidden = self._added_slopes(batch, outputs, real.flatten().nonzero().flatten(), hidden_trains)
        return errors if at_logits is None else errors.add_(at_logits), at_hidden

    def add_distance_gradients(self, gradients: Tensor) -> None:
        """After `slopes`: the part of the gradient that does not pass through the outputs."""
        if self._distance_slopes is not None:
            gradients.addcmul_(self.moved(), 2 * self._distance_slopes[:, None])

    def moved(self) -> Tensor:
        return self.weights - self.received[:, : self.weights.shape[1]]

    @torch.enable_grad()
    def _added_slopes(
        self, batch: SampleBatch, outputs: Pass, rows: Tensor, hidden_trains: bool
    ) -> list[Tensor | None]:
        logits, hidden = outputs.logits.detach().requires_grad_(), outputs.hidden.detach().requires_grad_(hidden_trains)
        step = SampleStep(
            round=self.training.round,
            phase=self.planned.number,
            number=self.steps,
            clients=batch.clients,
            owner=rows // batch.labels.shape[1],
            labels=_real(batch.labels, rows),
            train=torch.ones_like(rows, dtype=torch.bool),
            logits=_real(logits, rows),
            hidden=_real(hidden, rows),
            inputs=_real(batch.inputs, rows),
            _group=self,
            _batch=batch,
            _rows=rows,
        )

        def trained() -> list[Tensor]:
            leaves = logits, hidden, vars(step).get("squared_distance")
            return [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]

        values = self.hooks.losses(self.planned, step, trained)
        with blaming(self.planned.loss_names, self.training.round):
            self.own_gradients = self.hooks.own_gradients(values)
            if values:
                torch.autograd.backward(values, inputs=trained())
        self._distance_slopes = step.squared_distance.grad if "squared_distance" in vars(step) else None
        return [logits.grad, hidden.grad]


@dataclass(eq=False, kw_only=True)
class SampleStep(Step):
    """A row for each sample of the step's minibatches, all of which train. `inputs` are as the model took them."""

    inputs: Tensor
    _group: GroupLoss
    _batch: SampleBatch
    _rows: Tensor

    @functools.cached_property
    def received(self) -> Pass:
        return self._outputs_of(self._group.received)

    @functools.cached_property
    def previous(self) -> Pass:
        if (models := self._group.training.previous) is None:
            raise InputError(NOT_KEPT)
        return self._outputs_of(models[self.clients])

    @functools.cached_property
    def squared_distance(self) -> Tensor:
        return self._group.moved().square_().sum(1).requires_grad_()

    @torch.no_grad()
    def _outputs_of(self, models: Tensor) -> Pass:
        return Pass(*(_real(part, self._rows) for part in self._group.run(models, self._batch.inputs)))


def _real(padded: Tensor, rows: Tensor) -> Tensor:
    flat = padded.flatten(0, 1)
    return flat if len(rows) == len(flat) else flat.index_select(0, rows)
