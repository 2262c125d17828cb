"""A round of local training on samples: one client at a time for a torch module, in groups for the MLP and the CNN."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.data import sample_draws
from fedtd_fast.data.client_samples import ClientSamples
from fedtd_fast.ops.convnet import Sgd
from fedtd_fast.ops.objectives import terms_of
from fedtd_fast.ops.schedule import Schedule
from fedtd_fast.training.phases import GroupHooks, plan_phases
from fedtd_fast.training.samples.descent import Descent
from fedtd_fast.training.samples.losses import GroupLoss
from fedtd_fast.training.samples.model import SampleModel
from fedtd_fast.training.samples.recipe import Recipe, SampleBatch
from fedtd_fast.training.step import Stepped
from fedtd_fast.training.trainer import Training

# The working set of a group of clients. On a CPU it should stay in cache.
GROUP_BYTES = {"cpu": 2**23, "cuda": 2**29}


@dataclass(frozen=True, eq=False)
class SampleTraining:
    """`augment` asks for random crops and flips."""

    samples: ClientSamples
    model: SampleModel
    training: Training
    augment: bool = False

    @functools.cached_property
    def _noisy(self) -> bool:
        return bool(self.samples.noise.any())

    @torch.no_grad()
    def train(self, starts: Tensor, clients: Tensor, round: int, recipe: Recipe) -> Tensor:
        """Row k is the model of `clients[k]` after it has trained from `starts[k]`."""
        training, network = replace(self.training, round=round, schedule=self._schedule(recipe)), self.model.network
        phases = plan_phases(training.schedule, (), training.hooks, network.layout)
        counts, ids = self.samples.ptr[clients + 1] - self.samples.ptr[clients], clients.tolist()
        descending, rows = counts.sort(descending=True, stable=True)
        sizes, order, trained = descending.tolist(), rows.tolist(), starts.new_empty(starts.shape)
        for group in self._groups(sizes, in_step=bool(training.hooks)):
            members = rows[group]
            context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            own_starts = starts[members]
            if self.model.is_module:
                network.load(own_starts[0])
                weights, client = network.weights[None], ids[order[group.start]]
                context = network.training(seeds.key(training.seed, f"{recipe.stream} dropout", round, client))
            else:
                weights = own_starts.clone()
            hooks = GroupHooks(training.hooks, clients[members], training.schedule)
            received = own_starts if training.anchor is None else training.anchor.expand_as(own_starts)
            with context:
                for planned in phases:
                    loss = GroupLoss(
                        training, planned, hooks, weights[:, : network.trainable], received, self.model.run
                    )
                    self._run_phase(loss, clients[members], sizes[group], own_starts, recipe)
            hooks.finish()
            trained[members] = weights
        return trained

    def batches(self, client: int, round: int, epoch: int, stream: str) -> Iterator[SampleBatch]:
        """One pass over a client's clean data."""
        size = int(self.samples.ptr[client + 1] - self.samples.ptr[client])
        return self._epoch(self.samples.ptr.new_tensor([client]), [size], round, epoch, stream)

    def _groups(self, sizes: list[int], *, in_step: bool) -> Iterator[slice]:
        """Cuts descending sizes into runs that fit the cache, and of which less than half is padding.

        With `in_step`, a run's clients have as many batches, so that what a loss sees does not depend on their company.
        """
        start = 0
        while start < len(sizes):
            stop = start + 1
            if (room := self._room(sizes[start])) > 1:
                similar = bisect.bisect_right(sizes, -sizes[start], start, key=lambda size: -2 * size)
                if in_step:
                    full = (sizes[start] - 1) // self.training.schedule.batch_size * self.training.schedule.batch_size
                    similar = min(similar, bisect.bisect_left(sizes, -full, start, key=lambda size: -size))
                stop = max(stop, min(similar, start + room))
            yield slice(start, stop)
            start = stop

    def _room(self, size: int) -> int:
        """How many clients of this size may train together."""
        device, batch = self.samples.device.type, min(size, self.training.schedule.batch_size)
        limit, each = min(GROUP_BYTES[device], memory.budget() // 8), 16 * self.model.network.trainable + 24 * size
        if (fused := self.model.network.fused) is not None:
            each += fused.bytes_for(batch)
            # One client already outgrows a core's cache, so company serves only to keep the threads busy.
            return min(torch.get_num_threads(), memory.budget() // 8 // each) if device == "cpu" else limit // each
        if self.model.mlp is None or not self.model.in_groups:
            return 1
        return limit // (each + 8 * batch * sum(self.model.mlp.widths))

    def _run_phase(self, loss: GroupLoss, clients: Tensor, sizes: list[int], starts: Tensor, recipe: Recipe) -> None:
        planned, weights, layout = loss.planned, loss.weights, self.model.network.layout.without_statistics()
        phase, schedule = planned.phase, loss.training.schedule.faster(planned.phase.rate)
        stream = f"{recipe.stream} phase {planned.number}" if planned.number else recipe.stream
        frozen = None
        if planned.names is not None and len(planned.names) < len(layout.entries):
            frozen = layout.columns(planned.names, weights.device), weights.clone()
        for epoch in range(phase.epochs):
            if phase.restarts or not epoch:
                descent = Descent(schedule, weights, clients, None if planned.number else loss.training.moments)
                loss.hooks.restart(planned)
            drops = 0 if planned.number else sum(epoch >= share * phase.epochs - 1e-9 for share in recipe.drops)
            batches: Iterable[SampleBatch] = self._epoch(clients, sizes, loss.training.round, epoch, stream)
            batches = map(recipe.poison, batches) if recipe.poison else batches
            if terms_of(loss.training.objective):
                self._balance(loss, batches := list(batches))
            for batch in batches:
                # Sizes descend, so the clients that still have a batch come first.
                count = len(batch.clients)
                own, began = weights[:count], starts[:count, : weights.shape[1]]
                self._step(loss, descent, batch, schedule.learning_rate * 0.1**drops, _steering(recipe, own, began))
                if frozen:
                    torch.where(frozen[0], own, frozen[1][:count], out=own)
                if recipe.project:
                    recipe.project(own, began)
                if loss.own_gradients:
                    loss.hooks.descend(loss.own_gradients, torch.arange(len(clients), device=clients.device) < count)
                if loss.hooks.watches_steps:
                    stepped = Stepped(loss.training.round, planned.number, loss.steps, batch.clients, own, began)
                    loss.hooks.after_step(stepped)
                    if frozen:
                        frozen[1][:count] = own
                loss.steps += 1
        if phase.epochs:
            descent.finish()

    def _step(
        self,
        loss: GroupLoss,
        descent: Descent,
        batch: SampleBatch,
        rate: float,
        steer: Callable[[Tensor], object] | None,
    ) -> None:
        schedule, count = loss.training.schedule, len(batch.clients)
        weights, plain = loss.weights[:count], schedule.optimizer == "sgd" and not (steer or loss.planned.losses)
        # Where nothing reads the gradient but SGD, the kernel takes the step and saves its trip through memory.
        if plain and self.model.network.fused is not None:
            sgd = Sgd(rate, schedule.momentum, schedule.weight_decay)
            self.model.differentiate(weights, batch, loss.slopes, descent.means[:count], sgd)
            return
        gradients = descent.gradients[:count]
        self.model.differentiate(weights, batch, loss.slopes, gradients)
        loss.add_distance_gradients(gradients)
        descent.step(gradients, rate, steer)

    def _schedule(self, recipe: Recipe) -> Schedule:
        usual = self.training.schedule
        return replace(
            usual,
            steps=recipe.epochs or usual.steps,
            optimizer=usual.optimizer if recipe.momentum is None else "sgd",
            learning_rate=recipe.learning_rate or usual.learning_rate,
            weight_decay=usual.weight_decay if recipe.weight_decay is None else recipe.weight_decay,
            momentum=usual.momentum if recipe.momentum is None else recipe.momentum,
        )

    def _balance(self, loss: GroupLoss, epoch: list[SampleBatch]) -> None:
        """By the labels as they are trained on, since an attacker's own data may hold none of its target."""
        counts = self.samples.labels.new_zeros(len(loss.weights), self.model.network.layout.classes)
        for batch in epoch:
            counts.scatter_add_(1, batch.labels, batch.first(batch.sizes).long())
        terms = terms_of(loss.training.objective)
        loss.offsets = [found for term in terms if (found := term.logit_offsets(counts)) is not None]
        loss.class_weights = [found for term in terms if (found := term.class_weights(counts)) is not None]

    def _epoch(self, clients: Tensor, sizes: list[int], round: int, epoch: int, stream: str) -> Iterator[SampleBatch]:
        """A client's order is that of its samples' keys, which do not depend on the other clients."""
        samples, step = self.samples, self.training.schedule.batch_size
        first = samples.ptr[clients, None]
        counts = samples.ptr[clients + 1, None] - first
        slots = torch.arange(sizes[0], device=clients.device)
        keys = sample_draws.keys_of(self.training.seed, stream, round, epoch, items=clients)
        keys, places = sample_draws.derive(keys[:, None], slots).masked_fill_(slots >= counts, 2**63 - 1).sort(1)
        places = places.minimum(counts - 1)
        for start in range(0, sizes[0], step):
            active = bisect.bisect_left(sizes, -start, key=lambda size: -size)
            own, own_keys = places[:active, start : start + step], keys[:active, start : start + step]
            rows = first[:active] + own
            inputs = samples.inputs.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            if self.augment:
                inputs = sample_draws.crop_and_flip(inputs, own_keys, -samples.mean / samples.std)
            if self._noisy:
                inputs = sample_draws.add_noise(inputs, own_keys, samples.noise[clients[:active], None])
            lengths = (counts[:active, 0] - start).clamp(max=step)
            yield SampleBatch(inputs, samples.labels[rows], clients[:active], lengths, own, own_keys)


def _steering(recipe: Recipe, weights: Tensor, starts: Tensor) -> Callable[[Tensor], object] | None:
    steer = recipe.steer
    return None if steer is None else lambda gradients: steer(gradients, weights, starts)
