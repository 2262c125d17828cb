"""Trains a built-in network by the fused kernel, which pauses for a user's `local_loss` and `after_local_step`.

Autograd so sees only what the loss itself computes. The draws are the batched trainer's, which takes over, with the
same results but for rounding, wherever the kernel cannot serve.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.batched.graph_net import BatchedGraphNet
from fedtd_fast.models.batched.inputs import AllRowsNeeded
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.module_passes import group_of
from fedtd_fast.ops import _extension
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.ops.fused.packing import packing_of
from fedtd_fast.ops.fused.stepped import LossSlopes, Run, SteppedCall, can_take_steps
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import ClassWeights, LabelPrior, Moments, terms_of
from fedtd_fast.ops.passes import NOT_KEPT, Frozen, Group, Pass
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer
from fedtd_fast.training.graphs.idle_rows import IdleRows
from fedtd_fast.training.graphs.native_trainer import NativeTrainer, results_of
from fedtd_fast.training.graphs.step import GraphStep, LocalRound
from fedtd_fast.training.graphs.torch_trainer import seeded
from fedtd_fast.training.own_losses import blaming
from fedtd_fast.training.phases import GroupHooks, plan_phases, undone_on
from fedtd_fast.training.step import Step, Stepped
from fedtd_fast.training.trainer import Outputs, Training, rows_of
from fedtd_fast.updates import Updates


class _AutogradNeeded(BaseException):
    """Not an `Exception`, since it passes through users' code."""


class SteppedTrainer:
    """To its callers it is the batched trainer, and it keeps moments as that does."""

    name = "batched"

    def __init__(self, network: Network, layout: Layout) -> None:
        self._network, self._layout, self._net = network, layout, BatchedGraphNet(network)
        self._native = NativeTrainer(network)
        self._batched = BatchedTrainer(self._net, layout, self._native)
        self.update_bytes, self.run = self._batched.update_bytes, self._native.run
        self._workspaces, self._moments = Recycler(), Recycler()
        self._groups: weakref.WeakKeyDictionary[ClientGraphs, tuple[object, list[Group]]] = weakref.WeakKeyDictionary()
        self._needs_autograd = not can_take_steps(network)

    def __reduce__(self) -> tuple[type, tuple[Network, Layout]]:
        """A copy for another process leaves the caches behind."""
        return SteppedTrainer, (self._network, self._layout)

    @property
    def moments_width(self) -> int:
        return self._batched.moments_width

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        if len(ids) and not self._needs_autograd and _suits_the_kernel(clients, training):
            try:
                with undone_on((_AutogradNeeded, AllRowsNeeded), training.hooks, ids):
                    return self._train(clients, ids, ids if numbers is None else numbers, models, training)
            except (_AutogradNeeded, AllRowsNeeded):
                self._needs_autograd = True
        return self._batched.train(clients, ids, models, training, numbers)

    def _train(
        self, clients: ClientGraphs, ids: Tensor, numbers: Tensor, models: Tensor, training: Training
    ) -> tuple[Updates, Outputs | None]:
        with self._fused_moments(training, ids) as moments:
            call = self._native.prepare(clients, ids, models, replace(training, moments=moments), numbers)
            stepped, idle = SteppedCall(call, self._network, self._workspaces), None
            if call.fields["shared"] is not None:
                idle = IdleRows(self._layout, self._net.by_feature(False), models[0], training.schedule)
            runs = stepped.runs()
            for run, group in zip(runs, self._groups_of(clients, ids, numbers, runs), strict=True):
                own = ids[run]
                run_frozen = functools.partial(self._run_frozen, clients, own, rows_of(models, run), training.previous)
                with seeded(training, int(group.numbers[0]), clients.device):
                    kernel = stepped.begin(run, shows_weights="after_local_step" in training.hook_names)
                    passes = _KernelPasses(kernel, len(own), idle, run_frozen)
                    generator = torch.get_rng_state()
                    slopes = self._take_steps(passes, group, own, rows_of(models, run), training)
                    # The runs depend on the number of threads, and so would what a loss draws from torch's generator.
                    if not torch.get_rng_state().equal(generator):
                        raise _AutogradNeeded
                if idle and idle.is_pulled:
                    (name,) = idle.starts
                    torch.sub(idle.ends[name], idle.starts[name], out=call.shared)
                kernel.finish(slopes)
                # So that the next run gets its memory.
                del passes, kernel
            return results_of(call.result(), training)

    def _take_steps(
        self, passes: "_KernelPasses", group: Group, ids: Tensor, received: Tensor, training: Training
    ) -> LossSlopes:
        """All but the end of the last, whose slopes it returns."""
        (planned,) = plan_phases(training.schedule, (), training.hooks, self._layout)
        losses = [(own, replace(loss, function=passes.watched(loss.function))) for own, loss in planned.losses]
        planned = replace(planned, losses=losses)
        hooks = GroupHooks(training.hooks, ids, training.schedule)
        whole, slopes = LocalRound(training.seed, training.round, group), LossSlopes()
        hooks.restart(planned)
        for number in range(training.schedule.steps):
            key = whole.key(number, 0)
            passes.advance(slopes, self._net.dropout_keys(key))
            values = hooks.losses(planned, GraphStep.begin(whole, group, None, passes, number, key), passes.leaves)
            with blaming(planned.loss_names, training.round):
                gradients, slopes = hooks.own_gradients(values), passes.slopes_of(values)
            hooks.descend(gradients, None)
            if hooks.watches_steps:
                with passes.kernel.stepped_weights(slopes) as weights:
                    hooks.after_step(
                        Stepped(training.round, 0, number, group.numbers, weights, received.expand_as(weights))
                    )
                slopes = LossSlopes()
        hooks.finish()
        return slopes

    def _run_frozen(
        self, clients: ClientGraphs, ids: Tensor, received: Tensor, previous: Tensor | None, which: Frozen
    ) -> Pass:
        if which == "received":
            models = received
        elif previous is None:
            raise ValueError(NOT_KEPT)
        else:
            models = previous[ids]
        outputs = self._native.run(clients, ids, models, hidden=True)
        assert outputs.hidden is not None
        return Pass(outputs.logits, outputs.hidden)

    def _groups_of(self, clients: ClientGraphs, ids: Tensor, numbers: Tensor, runs: list[slice]) -> list[Group]:
        """They stay the same while everyone takes part."""
        key = ids.tolist(), numbers.tolist(), runs
        if clients not in self._groups or self._groups[clients][0] != key:
            self._groups[clients] = key, [group_of(clients.select(ids[run]), numbers[run]) for run in runs]
        return self._groups[clients][1]

    @contextmanager
    def _fused_moments(self, training: Training, ids: Tensor) -> Iterator[Moments | None]:
        """A padded copy of these clients' moments, which replaces them only if the training ends."""
        if (kept := training.moments) is None or not training.schedule.keeps_moments:
            yield None
            return
        packing = packing_of(self._network, ids.device)
        first = packing.size - packing.tail_size
        rows = slice(None) if len(ids) == len(kept.steps) else ids
        # The other clients' rows are never touched, so they take no memory.
        padded = Moments(self._moments.empty(len(kept.steps), 2, packing.size, device=ids.device), kept.steps.clone())
        padded.values[rows, :, :first] = kept.values[rows, :, :first]
        padded.values[rows, :, first:] = packing.pack_tails(kept.values[rows, :, first:])
        yield padded
        kept.values[rows, :, :first] = padded.values[rows, :, :first]
        kept.values[rows, :, first:] = packing.unpack_tails(padded.values[rows, :, first:])
        kept.steps.copy_(padded.steps)
        if len(diverged := ids[kept.steps[ids] == 0]):
            kept.values[diverged] = 0


class _KernelPasses:
    """The `Passes` of one run of `count` clients. Its outputs are leaves, and the kernel takes their slopes on."""

    def __init__(self, kernel: Run, count: int, idle: IdleRows | None, run_frozen: Callable[[Frozen], Pass]) -> None:
        self.kernel, self.run_frozen, self._count, self._idle, self._number = kernel, run_frozen, count, idle, -1
        self.in_loss = False

    def watched(self, loss: Callable[[Step], Tensor | None]) -> Callable[[Step], Tensor | None]:
        def call(step: Step) -> Tensor | None:
            self.in_loss = True
            value, self.in_loss = loss(step), False
            return value

        return call

    def advance(self, slopes: LossSlopes, dropout_keys: list[int]) -> None:
        self._leaves = [part.requires_grad_() for part in self.kernel.advance(slopes, dropout_keys)]
        self._number, self._has_run = self._number + 1, False

    def leaves(self) -> list[Tensor]:
        return self._leaves

    def slopes_of(self, values: list[Tensor]) -> LossSlopes:
        slopes = LossSlopes(*torch.autograd.grad(values, self._leaves, allow_unused=True)) if values else LossSlopes()
        if self._idle:
            self._idle.follow(self._number, None if slopes.distances is None else 2 * slopes.distances)
        return slopes

    def run(self, edges: Adjacency, features: Features | None, order: Tensor | None, dropout: bool) -> Pass:
        """Only the pass with which a step begins."""
        if self._has_run:
            raise _AutogradNeeded
        self._has_run = True
        logits, hidden = self._leaves[:2]
        return Pass(_LastLayer.apply(logits, hidden, self), hidden)

    def squared_distance(self) -> Tensor:
        distances = torch.zeros(self._count)
        if self._number:
            distances = self.kernel.squared_distances(self._idle.squares(self._number) if self._idle else None)
        self._leaves.append(distances.requires_grad_())
        return distances

    def squared_slopes(self, scores: Tensor, columns: Tensor | None) -> Tensor:
        raise _AutogradNeeded


class _LastLayer(torch.autograd.Function):
    """Ties the logits to the hidden units. Only the kernel has that gradient, so a loss that asks needs autograd."""

    @staticmethod
    def forward(context: Any, logits: Tensor, hidden: Tensor, passes: _KernelPasses) -> Tensor:
        context.passes = passes
        return logits.clone()

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        if context.passes.in_loss:
            raise _AutogradNeeded
        return slopes[0], None, None


def _suits_the_kernel(clients: ClientGraphs, training: Training) -> bool:
    return (
        clients.member_ptr is None
        and not _extension.runs_cuda_sources(clients.device)
        and not training.hook_names.isdisjoint({"local_loss", "after_local_step"})
        and "local_phases" not in training.hook_names
        and all(type(term) in (LabelPrior, ClassWeights) for term in terms_of(training.objective))
        and training.schedule.upload == "last"
        and training.anchor is None
    )
