"""Trains groups of clients at once by autograd. Their graphs are one block-diagonal graph; only the weights differ."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.batched.inputs import AllRowsNeeded, HeldRows
from fedtd_fast.models.batched.net import BatchedNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.ops.objectives import Schedule, terms_of
from fedtd_fast.training.graphs.grouping import Grouping
from fedtd_fast.training.graphs.idle_rows import IdleRows
from fedtd_fast.training.graphs.local_training import LocalTraining
from fedtd_fast.training.graphs.stacked import StackedModels
from fedtd_fast.training.graphs.stacked_updates import StackedUpdates
from fedtd_fast.training.graphs.torch_trainer import seeded
from fedtd_fast.training.phases import undone_on
from fedtd_fast.training.trainer import Outputs, Trainer, Training, rows_of
from fedtd_fast.updates import Updates


class BatchedTrainer:
    """`predictor` is a faster trainer of the same model, if there is one, to which `run` is left.

    `group_bytes` overrides the working set of a group.
    """

    name = "batched"

    def __init__(
        self, net: BatchedNet, layout: Layout, predictor: Trainer | None = None, group_bytes: int | None = None
    ) -> None:
        self._net, self._layout, self._predictor, self._group_bytes = net, layout, predictor, group_bytes
        self._groupings: weakref.WeakKeyDictionary[ClientGraphs, Grouping] = weakref.WeakKeyDictionary()
        self._buffers, self._working_memory = Recycler(), Recycler()

    def __reduce__(self) -> tuple[type, tuple[BatchedNet, Layout, Trainer | None, int | None]]:
        """A copy for another process leaves the caches behind."""
        return BatchedTrainer, (self._net, self._layout, self._predictor, self._group_bytes)

    @property
    def moments_width(self) -> int:
        return self._layout.without_statistics().size

    def update_bytes(self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training) -> Tensor:
        whole, by_feature = torch.full_like(ids, 4 * self._layout.size), self._by_feature(training)
        if not StackedUpdates.can_be_sparse(self._layout, by_feature):
            return whole
        features, width = self._layout.entries[0].shape
        # A loss shows only by running whether it needs all rows, which matters only if they would not fit.
        unsure = bool(training.hooks) and int(whole.sum()) > memory.budget() // 2
        if self._needs_all_rows(clients, models, training) or (
            unsure and self._asks_for_all(clients, ids, models, training)
        ):
            return whole + 4 * features
        rows = self._grouping(clients).touched_rows[ids]
        return whole + 4 * ((rows - features) * width + rows)

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        arguments = clients, ids, ids if numbers is None else numbers, models, training
        if not self._needs_all_rows(clients, models, training):
            with suppress(AllRowsNeeded), undone_on((AllRowsNeeded,), training.hooks, ids):
                return self._train(*arguments, False)
        return self._train(*arguments, True)

    @torch.no_grad()
    def run(self, clients: ClientGraphs, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs:
        if self._predictor:
            return self._predictor.run(clients, ids, models, hidden=hidden)
        training, outputs = Training(0, 0, Schedule()), []
        for places, _, held in self._groups(clients, ids, ids, training, not self._by_feature(training)):
            stacked = self._stacked(held, training, rows_of(models, places))
            found = stacked.passes(held.group, 0).run(held.group.edges, None, None, False)
            outputs.append((places, Outputs(*found)))
        return Outputs.in_order(outputs, clients.ptr.diff()[ids])

    def _train(
        self, clients: ClientGraphs, ids: Tensor, numbers: Tensor, models: Tensor, training: Training, all_rows: bool
    ) -> tuple[Updates, Outputs | None]:
        by_feature, outputs = self._by_feature(training), []
        rows = self._rows(clients, ids, all_rows)
        idle = None
        if not self._needs_all_rows(clients, models, training):
            idle = IdleRows(self._layout, by_feature, models[0], training.schedule)
        updates = StackedUpdates(self._layout, by_feature, models, rows, idle, self._buffers)
        for places, data, held in self._plan(clients, ids, numbers, training, all_rows):
            previous = None if training.previous is None else training.previous[ids[places]]
            stacked = self._stacked(held, training, rows_of(models, places), previous, idle)
            local = LocalTraining(stacked, data, held.group, ids[places], training)
            with seeded(training, int(held.group.numbers[0]), clients.device):
                if training.schedule.keeps_moments and training.moments is not None:
                    optimizer = stacked.resumed_optimizer(training.moments, ids[places])
                    local.run(optimizer)
                    optimizer.store(training.moments, ids[places])
                else:
                    local.run(stacked.optimizer())
            if training.outputs:
                outputs.append((places, Outputs(*local.outputs())))
            updates.take(places, stacked)
            # So that the next group gets its memory.
            del stacked, local
        return updates.result(), Outputs.in_order(outputs, clients.ptr.diff()[ids]) if outputs else None

    def _plan(
        self, clients: ClientGraphs, ids: Tensor, numbers: Tensor, training: Training, all_rows: bool
    ) -> list[tuple[Tensor, ClientGraphs, HeldRows]]:
        """The groups, which stay the same while everyone takes part."""
        grouping = self._grouping(clients)
        key = ids.tolist(), numbers.tolist(), all_rows, training.schedule, self._by_feature(training)
        if grouping.plan is None or grouping.plan[0] != key:
            grouping.plan = key, list(self._groups(clients, ids, numbers, training, all_rows))
        return grouping.plan[1]

    def _groups(
        self, clients: ClientGraphs, ids: Tensor, numbers: Tensor, training: Training, all_rows: bool
    ) -> Iterator[tuple[Tensor, ClientGraphs, HeldRows]]:
        """A group's clients have dense rows all or none."""
        grouping, by_feature, width = self._grouping(clients), self._by_feature(training), clients.features.width
        kinds = grouping.has_dense_rows[ids].long()
        first = sum(entry.stop - entry.start for entry in self._layout.entries if entry.name in by_feature)
        weights = self._layout.size - first + self._rows(clients, ids, all_rows) * (first // width)
        nodes, edges = grouping.nodes[ids], grouping.edges[ids]
        if clients.member_ptr is not None and training.round:
            share = (training.schedule.batch_size / clients.ptr.diff()[ids]).clamp(max=1)
            nodes, edges = (nodes * share).long(), (edges * share).long()
        # Each weight has a gradient and two moments.
        sizes = 4 * (4 * weights + nodes * (self._net.floats_per_node + (0 if by_feature else 2 * width)) + 8 * edges)
        for places in grouping.cut(kinds, sizes, self._group_bytes):
            yield places, *grouping.group(clients, ids[places], numbers[places], all_rows)

    def _stacked(
        self,
        held: HeldRows,
        training: Training,
        models: Tensor,
        previous: Tensor | None = None,
        idle: IdleRows | None = None,
    ) -> StackedModels:
        return StackedModels(
            self._net,
            self._layout,
            self._by_feature(training),
            held,
            training.schedule,
            models,
            previous,
            self._working_memory,
            training.anchor,
            idle,
        )

    def _by_feature(self, training: Training) -> Mapping[str, bool]:
        return self._net.by_feature(any(term.needs_slopes for term in terms_of(training.objective)))

    def _needs_all_rows(self, clients: ClientGraphs, models: Tensor, training: Training) -> bool:
        """Rows that a client does not touch can be left out only if they change alike on every client."""
        schedule = training.schedule
        own_course = len(models) > 1 or schedule.upload == "best" or schedule.keeps_moments
        own_course |= training.anchor is not None
        touched = any(term.touches_all_rows for term in terms_of(training.objective))
        # A later phase may leave rows alone that the usual one changes, or decay them further.
        touched |= bool({"local_phases", "after_local_step"} & training.hook_names)
        return own_course or touched or clients.member_ptr is not None or not self._by_feature(training)

    def _asks_for_all(self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training) -> bool:
        """By two steps of two clients, which leave no trace in what they keep."""
        hooks = tuple(
            replace(own, own={name: rows.clone() for name, rows in own.own.items()}) for own in training.hooks
        )
        brief = replace(training, schedule=replace(training.schedule, steps=2), outputs=False, hooks=hooks)
        try:
            self._train(clients, ids[:2], ids[:2], models, brief, False)
        except AllRowsNeeded:
            return True
        return False

    def _rows(self, clients: ClientGraphs, ids: Tensor, all_rows: bool) -> Tensor:
        return torch.full_like(ids, clients.features.width) if all_rows else self._grouping(clients).touched_rows[ids]

    def _grouping(self, clients: ClientGraphs) -> Grouping:
        if clients not in self._groupings:
            self._groupings[clients] = Grouping(clients)
        return self._groupings[clients]
