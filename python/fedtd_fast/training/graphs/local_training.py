"""A round of local training by autograd, for a group of clients. The loop's groups have one client each."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.module_passes import group_of
from fedtd_fast.ops import ragged, random
from fedtd_fast.ops.objectives import minibatches, round_key, terms_of
from fedtd_fast.ops.passes import Group, Pass, Passes
from fedtd_fast.training.graphs.cross_entropy import CrossEntropy
from fedtd_fast.training.graphs.step import GraphStep, LocalRound
from fedtd_fast.training.own_losses import blaming
from fedtd_fast.training.phases import GroupHooks, PlannedPhase, plan_phases
from fedtd_fast.training.step import Stepped
from fedtd_fast.training.trainer import Training

# (the sum of the clients' losses, a flag for those that take this step or None for all)
Descend = Callable[[Tensor, Tensor | None], None]


class Learners(Protocol):
    """The models of a group's clients, while they train."""

    layout: Layout

    def passes(self, group: Group, key: int, *, slopes: bool = False) -> Passes:
        """For one step, whose dropout is drawn from `key`."""

    def optimizer(self, names: Sequence[str] | None = None, rate: float = 1) -> Descend:
        """A fresh one, for these parameters or all, with `rate` times the learning rate."""

    def leaves(self) -> Collection[Tensor]:
        """What a loss must depend on to train anything."""

    def weights(self) -> tuple[Tensor, Tensor]:
        """A copy of each client's trainable parameters, and those that it began the round with."""

    def load(self, weights: Tensor) -> None: ...

    def remember(self, flags: Tensor) -> None:
        """Copies the flagged clients' models aside. The first call flags all."""

    def recall(self) -> None: ...


class Minibatch(NamedTuple):
    """The data of one step. Of whole graphs, `members` says which of the clients' they are."""

    data: ClientGraphs
    group: Group
    members: Tensor | None = None


class LocalTraining:
    """`ids` are the clients' rows in what they keep. `replacement` gives the loss that stands for the task's."""

    def __init__(
        self,
        learners: Learners,
        data: ClientGraphs,
        group: Group,
        ids: Tensor,
        training: Training,
        replacement: Callable[[ClientGraphs], Tensor] | None = None,
    ) -> None:
        self._learners, self._data, self._group, self._training = learners, data, group, training
        self._replacement, terms = replacement, terms_of(training.objective)
        self._phases = plan_phases(training.schedule, terms, training.hooks, learners.layout)
        self._hooks = GroupHooks(training.hooks, ids, training.schedule)
        self._round, self._cache = LocalRound(training.seed, training.round, group), dict[object, object]()
        self._cross_entropy = CrossEntropy(group, terms)
        self._task_loss = training.task_loss(data) if training.task_loss else self._cross_entropy

    def run(self, descend: Descend) -> None:
        """`descend` is the optimiser of the usual training, which may have kept its moments."""
        usual, *later = self._phases
        choosing = self._training.schedule.upload == "best" and bool(self._validation.any())
        best: Tensor | int = -1
        self._hooks.restart(usual)
        for epoch in range(usual.phase.epochs):
            for place, batch in enumerate(self._batches(epoch)):
                self._take_step(usual, epoch, batch, self._round.key(epoch, place), descend)
            if choosing:
                hits = self._validation_hits()
                self._learners.remember((hits > best) | (ragged.count(self._validation, self._data.ptr) == 0))
                best = hits.where(hits > best, best)
        if choosing and usual.phase.epochs:
            self._learners.recall()
        self._run_later(later, usual.phase.epochs)
        self._hooks.finish()

    @torch.no_grad()
    def outputs(self) -> Pass:
        return self._learners.passes(self._group, 0).run(self._group.edges, None, None, False)

    def loss(self, number: int) -> Tensor:
        """Of the usual training, summed over the clients, on all their data."""
        everything = Minibatch(self._data, self._group)
        ours, own = self._losses(self._phases[0], number, everything, self._round.key(number, 0))
        return torch.stack([*ours, *own]).sum()

    def _run_later(self, phases: Sequence[PlannedPhase], first: int) -> None:
        epochs = [(planned, epoch) for planned in phases for epoch in range(planned.phase.epochs)]
        for count, (planned, epoch) in enumerate(epochs):
            phase = planned.phase
            if phase.restarts or not epoch:
                descend = self._learners.optimizer(planned.names, phase.rate) if planned.names else None
                self._hooks.restart(planned)
            batches = [Minibatch(self._data, self._group)] if phase.full_batch else self._batches(first + count)
            for place, batch in enumerate(batches):
                # Every later step draws apart from the others, under the number that follows the usual epochs.
                key = self._round.key(first, (count + 1) % len(epochs) + place * len(epochs))
                self._take_step(planned, epoch, batch, key, descend)

    def _take_step(
        self, planned: PlannedPhase, number: int, batch: Minibatch, key: int, descend: Descend | None
    ) -> None:
        active = None if batch.members is None else batch.group.rows.sizes > 0
        ours, own = self._losses(planned, number, batch, key)
        with blaming(planned.loss_names, self._training.round):
            gradients = self._hooks.own_gradients(own)
            if descend and (losses := [*ours, *own]):
                descend(sum(losses[1:], losses[0]), active)
        self._hooks.descend(gradients, active)
        if self._hooks.watches_steps:
            self._show_weights(planned.number, number, active)

    def _losses(
        self, planned: PlannedPhase, number: int, batch: Minibatch, key: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The sums over clients of the built-in losses, and of the methods' own."""
        data, group, members = batch
        if self._replacement and planned.has_task_loss and not planned.losses:
            return [self._replacement(data)], []
        passes = self._learners.passes(group, key, slopes=any(term.needs_slopes for term in planned.terms))
        step = GraphStep.begin(self._round, group, members, passes, number, key)
        step.phase, step.cache, values = planned.number, self._cache, list[Tensor | None]()
        if planned.has_task_loss:
            values.append(self._replacement(data) if self._replacement else self._task_loss(step))
        if not planned.number:
            values += [term.loss(step) for term in planned.terms]
        elif planned.terms and planned.phase.loss:
            values.append(planned.phase.loss(step))
        ours = [value.sum() if value.dim() else value for value in values if value is not None]
        return ours, self._hooks.losses(planned, step, self._learners.leaves)

    def _show_weights(self, phase: int, number: int, active: Tensor | None) -> None:
        """Of the clients that took the step, so that what a hook does to one does not depend on its company."""
        (weights, received), numbers = self._learners.weights(), self._group.numbers
        chosen = slice(None) if active is None else active
        stepped = Stepped(self._training.round, phase, number, numbers[chosen], weights[chosen], received[chosen])
        self._hooks.after_step(stepped)
        self._learners.load(weights if active is None else weights.index_put_((active,), stepped.weights))

    def _batches(self, epoch: int) -> Iterator[Minibatch]:
        """The data of each step: everything, or of whole graphs each client's next minibatch, if it has one left."""
        data, group, training = self._data, self._group, self._training
        if not isinstance(data, WholeGraphs):
            yield Minibatch(data, group)
            return
        key, size = round_key(training.seed, training.round), training.schedule.batch_size
        orders = [
            [first + places for places in minibatches(random.derive(key, number), epoch, stop - first, size)]
            for number, (first, stop) in zip(group.numbers.tolist(), self._training_runs, strict=True)
        ]
        for batches in itertools.zip_longest(*orders, fillvalue=torch.empty(0, dtype=torch.long)):
            members = group.train_rows[torch.cat(batches).to(data.device)]
            some = data.regrouped(members, ragged.ptr_of(members.new_tensor([len(batch) for batch in batches])))
            yield Minibatch(some, group_of(some, group.numbers), members)

    @cached_property
    def _training_runs(self) -> list[tuple[int, int]]:
        """Each client's run of `train_rows`."""
        return list(itertools.pairwise(ragged.ptr_of(self._group.train)[self._group.rows.ptr].tolist()))

    @cached_property
    def _validation(self) -> Tensor:
        return self._data.has_role(Role.VALIDATION)

    def _validation_hits(self) -> Tensor:
        group = self._group
        right = self._cross_entropy.shifted(self.outputs().logits, group.rows.owner).argmax(1) == group.labels
        return ragged.count(right & self._validation, group.rows.ptr)
