"""Local training for any set of clients: one at a time for a torch module, in groups for the MLP and the CNN."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.data import sample_draws
from fedtd_fast.data.client_samples import ClientSamples
from fedtd_fast.engine.samples.lesson import Lesson
from fedtd_fast.engine.selection import Draw
from fedtd_fast.models.sample_nets import MlpNet
from fedtd_fast.ops.convnet import Sgd
from fedtd_fast.ops.objectives import ClassWeights, LabelPrior
from fedtd_fast.ops.passes import Pass
from fedtd_fast.ops.schedule import Optimizer, Schedule
from fedtd_fast.settings import Count, Index, NonNegative, Positive, ShareBelowOne
from fedtd_fast.training.samples import stacked_mlp
from fedtd_fast.training.samples.descent import Descent
from fedtd_fast.training.samples.losses import GroupLoss
from fedtd_fast.training.samples.network import Network
from fedtd_fast.training.samples.recipe import Batch, Recipe
from fedtd_fast.training.server_optimizer import ServerOptimizer

# The working set of a group of clients. On a CPU it should stay in cache.
GROUP_BYTES = {"cpu": 2**23, "cuda": 2**29}


@dataclass
class TrainSettings(ServerOptimizer):
    """The `train.*` settings for images and tables."""

    learning_rate: Positive = 0.01
    """The clients' step size."""
    momentum: ShareBelowOne = 0.9
    """For `sgd`."""
    weight_decay: NonNegative = 0.0
    """As in `torch.optim`."""
    batch_size: Count = 64
    """Samples in a step."""
    batched: bool = True
    """False trains the MLP as any other module, with other dropout masks."""
    judge_statistics: bool | None = None
    """Whether defenses see BatchNorm's running statistics. Unset, only under `--protocol paper`."""
    warmup_rounds: Index = 0
    """Clean FedAvg rounds before round 1."""
    validation_share: ShareBelowOne = 0.0
    """Training samples held out for choosing settings. At 0, up to 10,000 training samples stand in."""
    personalize: Literal["fine-tune", "fedper", "fedbn", "ditto"] | None = None
    """Gives each client a model of its own."""
    personal_epochs: Count | None = None
    """The epochs that train it, under `fine-tune` and `ditto`. Unset, the local epochs."""
    ditto_lambda: NonNegative = 0.1
    """The weight of Ditto's penalty."""
    optimizer: Optimizer = "sgd"
    """`sgd`, `adam` and `adamw` restart in every round. Under `adam-kept` and `adamw-kept` a client keeps its
    moments."""
    label_prior: bool = False
    """Adds log(1 + a client's count of a class) to that logit in training."""
    class_weights: Literal["none", "balanced"] = "none"
    """With `balanced`, each class that a client has weighs the same in its loss."""
    attacker_draw: Draw = "mean"
    """How many participants attack. With 19% and 10 participants, `mean` has 2 in nine rounds of ten and otherwise 1,
    `floor` always 1, and `random` a varying number, as on graphs."""
    bfloat16: bool = False
    """Train under `torch.autocast`, one client at a time. Weights, updates and scoring stay in float32."""


@dataclass(frozen=True, eq=False)
class Trainer:
    """`mlp` is the model, if it is to train by stacked products: in groups, or else one client at a time."""

    samples: ClientSamples
    network: Network
    mlp: MlpNet | None
    settings: TrainSettings
    epochs: int
    seed: int
    augment: bool
    in_groups: bool = True

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return self.samples.ptr.diff().tolist()

    @functools.cached_property
    def _noisy(self) -> bool:
        return bool(self.samples.noise.any())

    @torch.no_grad()
    def train(
        self, starts: Tensor, clients: Tensor, round: int, recipe: Recipe, lesson: Lesson | None = None
    ) -> Tensor:
        """Row k is the model of `clients[k]` after it has trained from `starts[k]`."""
        ids = clients.tolist()
        order = sorted(range(len(ids)), key=lambda row: -self._sizes[ids[row]])
        sizes, rows = [self._sizes[ids[row]] for row in order], clients.new_tensor(order)
        trained = starts.new_empty(starts.shape)
        for group in self._groups(sizes, in_step=bool(lesson and lesson.losses)):
            members = rows[group]
            context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            own_starts = starts[members]
            if self.mlp is None and self.network.fused is None:
                self.network.load(own_starts[0])
                weights, client = self.network.weights[None], ids[order[group.start]]
                context = self.network.training(seeds.key(self.seed, f"{recipe.stream} dropout", round, client))
            else:
                weights = own_starts.clone()
            loss = GroupLoss(lesson or Lesson(), round, weights[:, : self.network.trainable], own_starts, self._run)
            with context:
                self._descend(loss, clients[members], sizes[group], recipe)
            trained[members] = weights
        return trained

    def batches(self, client: int, round: int, epoch: int, stream: str) -> Iterator[Batch]:
        """One pass over a client's clean data."""
        return self._epoch(self.samples.ptr.new_tensor([client]), [self._sizes[client]], round, epoch, stream)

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
                    full = (sizes[start] - 1) // self.settings.batch_size * self.settings.batch_size
                    similar = min(similar, bisect.bisect_left(sizes, -full, start, key=lambda size: -size))
                stop = max(stop, min(similar, start + room))
            yield slice(start, stop)
            start = stop

    def _room(self, size: int) -> int:
        """How many clients of this size may train together."""
        device, batch = self.samples.device.type, min(size, self.settings.batch_size)
        limit, each = min(GROUP_BYTES[device], memory.budget() // 8), 16 * self.network.trainable + 24 * size
        if (fused := self.network.fused) is not None:
            each += fused.bytes_for(batch)
            # One client already outgrows a core's cache, so company serves only to keep the threads busy.
            return min(torch.get_num_threads(), memory.budget() // 8 // each) if device == "cpu" else limit // each
        if self.mlp is None or not self.in_groups:
            return 1
        return limit // (each + 8 * batch * sum(self.mlp.widths))

    def _descend(self, loss: GroupLoss, clients: Tensor, sizes: list[int], recipe: Recipe) -> None:
        schedule, weights = self._schedule(recipe), loss.weights
        descent = Descent(schedule, weights, clients, loss.lesson.moments)
        all_gradients, fused = weights.new_empty(weights.shape), self.network.fused
        # Where nothing reads the gradient but SGD, the kernel takes the step and saves its trip through memory.
        kernel_steps = fused is not None and schedule.optimizer == "sgd" and not (recipe.steer or loss.lesson.losses)
        for epoch in range(schedule.steps):
            drops = sum(epoch >= share * schedule.steps - 1e-9 for share in recipe.drops)
            rate = schedule.learning_rate * 0.1**drops
            batches: Iterable[Batch] = self._epoch(clients, sizes, loss.round, epoch, recipe.stream)
            batches = map(recipe.poison, batches) if recipe.poison else batches
            if self.settings.label_prior or self.settings.class_weights != "none":
                self._balance(loss, batches := list(batches))
            for batch in batches:
                # Sizes descend, so the clients that still have a batch come first.
                active = slice(len(batch.clients))
                own, starts, gradients = weights[active], loss.starts[active, : weights.shape[1]], all_gradients[active]
                if kernel_steps:
                    sgd = Sgd(rate, schedule.momentum, schedule.weight_decay)
                    self._differentiate(loss, own, batch, descent.means[active], sgd)
                else:
                    self._differentiate(loss, own, batch, gradients)
                    loss.add_distance_gradients(gradients)
                    descent.step(gradients, rate, _steering(recipe, own, starts))
                if recipe.project:
                    recipe.project(own, starts)
        descent.finish()

    def _differentiate(
        self, loss: GroupLoss, weights: Tensor, batch: Batch, out: Tensor, sgd: Sgd | None = None
    ) -> None:
        if (fused := self.network.fused) is not None:
            tape = fused.forward(weights, batch.inputs, trains=True)
            fused.backward(tape, weights, loss.slopes(batch, tape.outputs, True), out, sgd)
        elif self.mlp is not None:
            stacked_mlp.gradients(self.mlp, self.network.layout, weights, batch, loss.slopes, out)
        else:
            self.network.gradients(batch, loss.slopes, out, self.settings.bfloat16)

    def _schedule(self, recipe: Recipe) -> Schedule:
        usual = self.settings
        return Schedule(
            recipe.epochs or self.epochs,
            usual.optimizer if recipe.momentum is None else "sgd",
            recipe.learning_rate or usual.learning_rate,
            usual.weight_decay if recipe.weight_decay is None else recipe.weight_decay,
            momentum=usual.momentum if recipe.momentum is None else recipe.momentum,
        )

    def _balance(self, loss: GroupLoss, epoch: list[Batch]) -> None:
        """By the labels as they are trained on, since an attacker's own data may hold none of its target."""
        counts = self.samples.labels.new_zeros(len(loss.weights), self.network.layout.classes)
        for batch in epoch:
            counts.scatter_add_(1, batch.labels, batch.first(batch.sizes).long())
        loss.offsets = LabelPrior.of_counts(counts) if self.settings.label_prior else None
        loss.class_weights = ClassWeights.of_counts(counts) if self.settings.class_weights == "balanced" else None

    def _run(self, models: Tensor, inputs: Tensor) -> Pass:
        if self.network.fused is not None:
            return self.network.fused.forward(models, inputs).outputs
        if self.mlp is None:
            return self.network.run(models, inputs)
        return stacked_mlp.run(self.network.layout, models, inputs.flatten(2))

    def _epoch(self, clients: Tensor, sizes: list[int], round: int, epoch: int, stream: str) -> Iterator[Batch]:
        """A client's order is that of its samples' keys, which do not depend on the other clients."""
        samples, step = self.samples, self.settings.batch_size
        first = samples.ptr[clients, None]
        counts = samples.ptr[clients + 1, None] - first
        slots = torch.arange(sizes[0], device=clients.device)
        keys = sample_draws.keys_of(self.seed, stream, round, epoch, items=clients)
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
            yield Batch(inputs, samples.labels[rows], clients[:active], lengths, own, own_keys)


@dataclass(frozen=True, eq=False)
class AttackersTrainer:
    """The trainer that an attack is handed in a round. However often it trains one, each try starts from the
    moments that the client had kept, and the last try's are kept."""

    trainer: Trainer
    lesson: Lesson
    _kept: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def train(self, starts: Tensor, clients: Tensor, round: int, recipe: Recipe) -> Tensor:
        if (moments := self.lesson.moments) is not None:
            for client in clients.tolist():
                present = moments.values[client].clone(), moments.steps[client].clone()
                moments.values[client], moments.steps[client] = self._kept.setdefault(client, present)
        return self.trainer.train(starts, clients, round, recipe, self.lesson)

    def batches(self, client: int, round: int, epoch: int, stream: str) -> Iterator[Batch]:
        return self.trainer.batches(client, round, epoch, stream)


def _steering(recipe: Recipe, weights: Tensor, starts: Tensor) -> Callable[[Tensor], object] | None:
    steer = recipe.steer
    return None if steer is None else lambda gradients: steer(gradients, weights, starts)
