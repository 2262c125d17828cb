"""A round of local training as a list of phases, with the hooks of defenses and attacks. Every trainer follows it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import settings
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.schedule import Phase, Schedule
from fedtd_fast.ops.segment_descent import SegmentDescent
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.terms.base import Term
from fedtd_fast.training.hooks import TRAINING_HOOKS, Method
from fedtd_fast.training.own_losses import LossChecks, OwnLoss
from fedtd_fast.training.step import Step, Stepped


@dataclass(eq=False)
class Hooks:
    """One method's part in local training. `own` holds every client's copy of its `local_parameters`, by id."""

    method: Method
    sent: Mapping[str, Tensor] = field(default_factory=dict)
    own: dict[str, Tensor] = field(default_factory=dict)
    checks: dict[str, LossChecks] = field(default_factory=lambda: defaultdict(LossChecks))

    @staticmethod
    def names_of(method: Method | None) -> list[str]:
        """The hooks by which a method changes local training. No fused kernel runs any of them."""
        return [f"{type(method).__name__}.{hook}" for hook in TRAINING_HOOKS if method and hook in method.hooks]

    def loss(self, name: str, function: Callable[[Step], Tensor | None]) -> OwnLoss:
        return OwnLoss(f"{type(self.method).__name__}.{name}", function, self.checks[name])


@contextmanager
def undone_on(signals: tuple[type[BaseException], ...], hooks: Sequence[Hooks], ids: Tensor) -> Iterator[None]:
    """Puts back the methods' logs, the entries of their state and these clients' own parameters, to train them again.

    A tensor of the state that is changed in place stays changed, since a copy could be as large as all updates.
    """
    rows = [(values, values[ids]) for own in hooks for values in own.own.values()]
    logs = [(own.method, copy.deepcopy(vars(own.method).get("_logged", {}))) for own in hooks]
    states = [(state, dict(state)) for own in hooks for state in [getattr(own.method, "state", {})]]
    try:
        yield
    except signals:
        for state, entries in states:
            state.clear()
            state.update(entries)
        for values, before in rows:
            values[ids] = before
        for method, logged in logs:
            vars(method)["_logged"] = logged
        raise


@dataclass(frozen=True, eq=False)
class PlannedPhase:
    """`names` lists the model's parameters that it trains, or is None for all. `own` lists the methods' own."""

    number: int
    phase: Phase
    terms: Sequence[Term] = ()
    losses: Sequence[tuple[Hooks, OwnLoss]] = ()
    names: list[str] | None = None
    own: Sequence[tuple[Hooks, str]] = ()

    @property
    def has_task_loss(self) -> bool:
        return self.phase.loss is None or self.phase.adds_task_loss

    @property
    def loss_names(self) -> list[str]:
        return [loss.name for _, loss in self.losses]


def plan_phases(
    schedule: Schedule, terms: Sequence[Term], hooks: Sequence[Hooks], layout: Layout
) -> list[PlannedPhase]:
    """The usual training, then the phases of the built-in terms, and then those of the methods."""
    losses = [(own, own.loss("local_loss", own.method.local_loss)) for own in hooks if "local_loss" in own.method.hooks]
    everything = [(own, name) for own in hooks for name in own.own]
    plan = [PlannedPhase(0, Phase(epochs=schedule.steps), terms, losses, None, everything)]
    for term in terms:
        for phase in term.phases():
            plan.append(PlannedPhase(len(plan), phase, [term], names=_trained(phase, layout, ())[0]))
    for own in hooks:
        for place, phase in enumerate(_phases_of(own.method)):
            names, theirs = _trained(phase, layout, own.own)
            losses = [] if phase.loss is None else [(own, own.loss(f"local_phases()[{place}].loss", phase.loss))]
            plan.append(PlannedPhase(len(plan), phase, (), losses, names, [(own, name) for name in theirs]))
    return plan


def _phases_of(method: Method) -> Sequence[Phase]:
    phases = method.local_phases()
    if not isinstance(phases, list | tuple) or not all(isinstance(phase, Phase) for phase in phases):
        raise InputError(f"{type(method).__name__}.local_phases must return a list of Phase, but returned {phases!r}.")
    for phase in phases:
        settings.build(_Limits, {"epochs": phase.epochs, "rate": phase.rate}, "Phase")
    return phases


@dataclass
class _Limits:
    epochs: settings.Index
    rate: settings.NonNegative


def _trained(phase: Phase, layout: Layout, own: Collection[str]) -> tuple[list[str], list[str]]:
    trainable = layout.without_statistics()
    names = trainable.named(phase.parameters(trainable) if callable(phase.parameters) else phase.parameters, own)
    of_model = {entry.name for entry in trainable.entries}
    return [name for name in names if name in of_model], [name for name in names if name in own]


class GroupHooks:
    """The methods' hooks for clients that train together, in one round. `ids` are their rows of `Hooks.own`."""

    def __init__(self, hooks: Sequence[Hooks], ids: Tensor, schedule: Schedule) -> None:
        self._ids, self._schedule = ids, schedule
        self._own = {(own, name): values[ids].requires_grad_() for own in hooks for name, values in own.own.items()}
        self._caches: dict[Hooks, dict[Any, Any]] = defaultdict(dict)
        self._watchers = [own.method for own in hooks if "after_local_step" in own.method.hooks]

    def restart(self, planned: PlannedPhase) -> None:
        """Gives the methods' own parameters a fresh optimiser."""
        self._trained = {key: self._own[key] for key in planned.own}
        if self._trained:
            self._descent = SegmentDescent(self._schedule.faster(planned.phase.rate), len(self._ids), self._ids.device)
            self._rows = Segments(torch.arange(len(self._ids) + 1, device=self._ids.device))

    def losses(self, planned: PlannedPhase, step: Step, trained: Callable[[], Collection[Tensor]]) -> list[Tensor]:
        """The step's clients are the group's first."""
        values = []
        for hooks, loss in planned.losses:
            step.sent, step.cache = hooks.sent, self._caches[hooks]
            step.own = {name: self._own[hooks, name][: len(step.clients)] for name in hooks.own}
            if (value := loss(step, trained)) is not None:
                values.append(value.sum())
        return values

    def own_gradients(self, values: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """It leaves the values' graph in place, for the model's gradients."""
        if not (self._trained and values):
            return ()
        return torch.autograd.grad(values, list(self._trained.values()), retain_graph=True, allow_unused=True)

    def descend(self, gradients: Sequence[Tensor | None], active: Tensor | None) -> None:
        """Steps the methods' own parameters, of the flagged clients or of all."""
        if gradients:
            self._descent.advance(active)
            for place, (values, gradient) in enumerate(zip(self._trained.values(), gradients, strict=True)):
                if gradient is not None:
                    self._descent.step(str(place), values.detach(), gradient, self._rows)

    @property
    def watches_steps(self) -> bool:
        return bool(self._watchers)

    @torch.no_grad()
    def after_step(self, stepped: Stepped) -> None:
        for method in self._watchers:
            name = f"{type(method).__name__}.after_local_step"
            try:
                returned = method.after_local_step(stepped)  # type: ignore[func-returns-value]
            except Exception as error:
                raise InputError(f"{name} failed in round {stepped.round}: {type(error).__name__}: {error}") from error
            if returned is not None and returned is not stepped.weights:
                raise InputError(f"{name} must change step.weights in place, and return nothing.")

    @torch.no_grad()
    def finish(self) -> None:
        """A client whose training diverged keeps what it had."""
        for (hooks, name), values in self._own.items():
            finite = values.reshape(len(values), -1).isfinite().all(1)
            hooks.own[name][self._ids[finite]] = values[finite]
