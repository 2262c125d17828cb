"""A round of local training by autograd, for a group of clients. The loop's groups have one client each."""

import itertools
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.models.module_passes import group_of
from fedtd_fast.ops import ragged, random
from fedtd_fast.ops.objectives import minibatches, round_key, terms_of
from fedtd_fast.ops.passes import Group, Pass, Passes
from fedtd_fast.training.graphs.cross_entropy import CrossEntropy
from fedtd_fast.training.graphs.step import GraphStep, LocalRound
from fedtd_fast.training.step import LocalLoss, blaming
from fedtd_fast.training.trainer import Lesson

# (the sum of the clients' losses, a flag for those that take this step or None for all)
Descend = Callable[[Tensor, Tensor | None], None]


class Learners(Protocol):
    """The models of a group's clients, while they train."""

    def passes(self, group: Group, key: int, *, slopes: bool = False) -> Passes:
        """For one step, whose dropout is drawn from `key`."""

    def optimizer(self, *, norms_only: bool = False, stride: float = 1) -> Descend:
        """A fresh one, with `stride` times the learning rate."""

    def leaves(self) -> Collection[Tensor]:
        """What a loss must depend on to train anything."""

    def remember(self, flags: Tensor) -> None:
        """Copies the flagged clients' models aside. The first call flags all."""

    def recall(self) -> None: ...


class Batch(NamedTuple):
    """The data of one step. Of whole graphs, `members` says which of the clients' they are."""

    data: ClientGraphs
    group: Group
    members: Tensor | None = None


class LocalTraining:
    """All of the group's clients have the same `losses`. `replacement` gives the loss that stands for cross-entropy.

    `checked` collects the names of the losses whose gradients have been examined, which is done once.
    """

    def __init__(
        self,
        learners: Learners,
        data: ClientGraphs,
        group: Group,
        lesson: Lesson,
        checked: set[str],
        replacement: Callable[[ClientGraphs], Tensor] | None = None,
    ) -> None:
        self._learners, self._data, self._group, self._lesson = learners, data, group, lesson
        self._replacement, self._terms = replacement, terms_of(lesson.objective)
        self._losses = [loss for loss in lesson.losses if loss.only is None or loss.applies_to(group.numbers[:1]).any()]
        self._round = LocalRound(lesson.seed, lesson.round, group)
        self._caches: dict[LocalLoss | None, dict[object, object]] = {key: {} for key in (None, *self._losses)}
        self._cross_entropy = CrossEntropy(group, self._terms)
        self._checked = checked

    def run(self, descend: Descend) -> None:
        lesson = self._lesson
        choosing = lesson.schedule.upload == "best" and bool(self._validation.any())
        best: Tensor | int = -1
        for epoch in range(lesson.schedule.steps):
            for place, batch in enumerate(self._batches(epoch)):
                active = None if batch.members is None else batch.group.rows.sizes > 0
                loss = self.loss(epoch, place, batch)
                with blaming(self._losses, lesson.round):
                    descend(loss, active)
            if choosing:
                hits = self._validation_hits()
                self._learners.remember((hits > best) | (ragged.count(self._validation, self._data.ptr) == 0))
                best = hits.where(hits > best, best)
        if choosing and lesson.schedule.steps:
            self._learners.recall()
        self._tune_norms()

    @torch.no_grad()
    def outputs(self) -> Pass:
        return self._learners.passes(self._group, 0).run(self._group.edges, None, None, False)

    def loss(self, epoch: int, place: int = 0, batch: Batch | None = None) -> Tensor:
        """The sum over clients, at an epoch's step number `place`. By default it is on all their data."""
        data, group, members = batch or Batch(self._data, self._group)
        if self._replacement and not self._losses:
            return self._replacement(data)
        step = self.step(epoch, place, members, group, slopes=any(term.needs_slopes for term in self._terms))
        total = self._replacement(data) if self._replacement else self._cross_entropy(step)
        values = [term.loss(step) for term in self._terms] + [self._own_loss(loss, step) for loss in self._losses]
        return sum((value.sum() for value in values if value is not None), total)

    def step(self, number: int, place: int, members: Tensor | None, group: Group, *, slopes: bool = False) -> GraphStep:
        key = self._round.key(number, place)
        step = GraphStep.begin(
            self._round, group, members, self._learners.passes(group, key, slopes=slopes), number, key
        )
        step.sent, step.cache = self._lesson.sent, self._caches[None]
        return step

    def _own_loss(self, loss: LocalLoss, step: GraphStep) -> Tensor | None:
        step.cache = self._caches[loss]
        value = loss(step)
        if value is None or loss.name in self._checked:
            return value
        if not _depends_on(value, self._learners.leaves()):
            raise InputError(f"{loss.name} returned a loss with no gradient in the model, so it would train nothing.")
        if len(step.clients) > 1:
            self._checked.add(loss.name)
            loss.check_clients_apart(value, step)
        return value

    def _batches(self, epoch: int) -> Iterator[Batch]:
        """The data of each step: everything, or of whole graphs each client's next minibatch, if it has one left."""
        data, group, lesson = self._data, self._group, self._lesson
        if not isinstance(data, WholeGraphs):
            yield Batch(data, group)
            return
        key, size = round_key(lesson.seed, lesson.round), lesson.schedule.batch_size
        orders = [
            [first + places for places in minibatches(random.derive(key, number), epoch, stop - first, size)]
            for number, (first, stop) in zip(group.numbers.tolist(), self._training_runs, strict=True)
        ]
        for batches in itertools.zip_longest(*orders, fillvalue=torch.empty(0, dtype=torch.long)):
            members = group.train_rows[torch.cat(batches).to(data.device)]
            some = data.regrouped(members, ragged.ptr_of(members.new_tensor([len(batch) for batch in batches])))
            yield Batch(some, group_of(some, group.numbers), members)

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

    def _tune_norms(self) -> None:
        lesson, group, number = self._lesson, self._group, self._lesson.schedule.steps
        for term in self._terms:
            losses = term.norm_losses(group, lesson.seed, lesson.round)
            if losses is None:
                continue
            for place, loss in enumerate(losses, 1):
                step = self.step(number, place, None, group, slopes=True)
                self._learners.optimizer(norms_only=True, stride=term.norm_stride)(loss(step).sum(), None)
            self._learners.optimizer()(self._cross_entropy(self.step(number, 0, None, group)), None)


def _depends_on(value: Tensor, leaves: Collection[Tensor]) -> bool:
    wanted, seen, nodes = set(map(id, leaves)), set(), [value.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        if id(getattr(node, "variable", None)) in wanted:
            return True
        seen.add(node)
        nodes.extend(following for following, _ in node.next_functions)
    return id(value) in wanted
