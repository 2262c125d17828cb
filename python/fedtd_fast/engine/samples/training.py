"""Local SGD for any set of clients: one at a time for a torch module, in groups for the MLP."""

import bisect
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.attacks.samples import Batch, Recipe
from fedtd_fast.data import sample_draws
from fedtd_fast.data.client_samples import ClientSamples
from fedtd_fast.engine.samples import stacked_mlp
from fedtd_fast.engine.samples.network import Network
from fedtd_fast.engine.server_optimizer import ServerOptimizer
from fedtd_fast.models.sample_nets import MlpNet
from fedtd_fast.settings import Count, Index, NonNegative, Positive, ShareBelowOne

# The working set of a group of clients. On a CPU it should stay in cache.
GROUP_BYTES = {"cpu": 2**23, "cuda": 2**29}


@dataclass
class TrainSettings(ServerOptimizer):
    """The `train.*` settings for images and tables."""

    learning_rate: Positive = 0.01
    momentum: ShareBelowOne = 0.9
    weight_decay: NonNegative = 0.0
    batch_size: Count = 64
    batched: bool = True
    judge_statistics: bool | None = None
    warmup_rounds: Index = 0
    validation_share: ShareBelowOne = 0.0
    personalize: Literal["fine-tune", "fedper", "fedbn", "ditto"] | None = None
    personal_epochs: Count | None = None
    ditto_lambda: NonNegative = 0.1


@dataclass(frozen=True, eq=False)
class Trainer:
    """`mlp` is the model, if its clients are to train in groups. Momentum starts from zero every time."""

    samples: ClientSamples
    network: Network
    mlp: MlpNet | None
    settings: TrainSettings
    epochs: int
    seed: int
    augment: bool

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return self.samples.ptr.diff().tolist()

    @functools.cached_property
    def _noisy(self) -> bool:
        return bool(self.samples.noise.any())

    @torch.no_grad()
    def train(self, starts: Tensor, clients: Tensor, round: int, recipe: Recipe) -> Tensor:
        """Row k is the model of `clients[k]` after it has trained from `starts[k]`."""
        ids = clients.tolist()
        order = sorted(range(len(ids)), key=lambda row: -self._sizes[ids[row]])
        sizes, rows = [self._sizes[ids[row]] for row in order], clients.new_tensor(order)
        trained = starts.new_empty(starts.shape)
        for group in self._groups(sizes):
            members = rows[group]
            context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            own_starts = starts[members]
            if self.mlp is None:
                self.network.load(own_starts[0])
                weights, client = self.network.weights[None], ids[order[group.start]]
                context = self.network.training(seeds.key(self.seed, f"{recipe.stream} dropout", round, client))
            else:
                weights = own_starts.clone()
            trainable = slice(self.network.trainable)
            with context:
                self._descend(
                    weights[:, trainable], own_starts[:, trainable], clients[members], sizes[group], round, recipe
                )
            trained[members] = weights
        return trained

    def batches(self, client: int, round: int, epoch: int, stream: str) -> Iterator[Batch]:
        """One pass over a client's clean data."""
        return self._epoch(self.samples.ptr.new_tensor([client]), [self._sizes[client]], round, epoch, stream)

    def _groups(self, sizes: list[int]) -> Iterator[slice]:
        """Cuts descending sizes into runs that fit the cache, and of which less than half is padding."""
        start, limit = 0, min(GROUP_BYTES[self.samples.device.type], memory.budget() // 8)
        while start < len(sizes):
            stop = start + 1
            if self.mlp is not None:
                floats = 4 * self.network.trainable + 2 * min(sizes[start], self.settings.batch_size) * sum(
                    self.mlp.widths
                )
                similar = bisect.bisect_right(sizes, -sizes[start], start, key=lambda size: -2 * size)
                stop = max(stop, min(similar, start + limit // (4 * floats + 24 * sizes[start])))
            yield slice(start, stop)
            start = stop

    def _descend(
        self, weights: Tensor, starts: Tensor, clients: Tensor, sizes: list[int], round: int, recipe: Recipe
    ) -> None:
        epochs = recipe.epochs or self.epochs
        momentum = self.settings.momentum if recipe.momentum is None else recipe.momentum
        decay = self.settings.weight_decay if recipe.weight_decay is None else recipe.weight_decay
        all_gradients, all_velocities = weights.new_empty(weights.shape), weights.new_zeros(weights.shape)
        for epoch in range(epochs):
            drops = sum(epoch >= share * epochs - 1e-9 for share in recipe.drops)
            rate = (recipe.learning_rate or self.settings.learning_rate) * 0.1**drops
            for batch in self._epoch(clients, sizes, round, epoch, recipe.stream):
                # Sizes descend, so the clients that still have a batch come first.
                active = slice(len(batch.clients))
                own, gradients, velocities = weights[active], all_gradients[active], all_velocities[active]
                self._gradients(own, recipe.poison(batch) if recipe.poison else batch, gradients)
                if decay:
                    gradients.add_(own, alpha=decay)
                if recipe.steer:
                    recipe.steer(gradients, own, starts[active])
                torch.add(gradients, velocities, alpha=momentum, out=velocities)
                own.sub_(velocities, alpha=rate)
                if recipe.project:
                    recipe.project(own, starts[active])

    def _gradients(self, weights: Tensor, batch: Batch, out: Tensor) -> None:
        if self.mlp is None:
            self.network.gradients(batch, out)
        else:
            stacked_mlp.gradients(self.mlp, self.network.layout, weights, batch, out)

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
