"""The clean data on which a defense may run models: the server's root set, a validator's samples, or noise."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.data import sample_draws
from fedtd_fast.engine.samples.lesson import Lesson, state_for_moments
from fedtd_fast.ops.schedule import Schedule
from fedtd_fast.training.samples import stacked_mlp
from fedtd_fast.training.samples.recipe import Recipe
from fedtd_fast.training.samples.trainer import Trainer


@dataclass(frozen=True, eq=False)
class SampleSite:
    """`read` makes the inputs when they are needed, so that keeping a site for every client copies no data.

    `complete` turns models as the defense sees them into whole ones, with running statistics.
    """

    read: Callable[[], Tensor]
    labels: Tensor
    trainer: Trainer
    complete: Callable[[Tensor], Tensor]
    name: str

    def logits(self, models: Tensor) -> Tensor:
        inputs, network, mlp = self.read(), self.trainer.network, self.trainer.mlp
        if mlp is None:
            return torch.stack([network.logits(self.complete(model), inputs) for model in models])
        blocks = memory.blocks(len(models), 8 * len(inputs) * max(mlp.widths))
        passes = (stacked_mlp.run(network.layout, models[block].float(), inputs.flatten(1)) for block in blocks)
        return torch.cat([outputs.logits for outputs in passes])

    def activations(self, models: Tensor, samples: slice) -> list[Tensor]:
        inputs, fused = self.read()[samples], self.trainer.network.fused
        if fused is not None and fused.shows_layers and len(inputs):
            return fused.layers(models.float(), inputs.expand(len(models), *inputs.shape))
        by_model = [self.trainer.network.activations(self.complete(model), inputs) for model in models]
        return [torch.stack(layer) for layer in zip(*by_model, strict=True)]

    def train(self, model: Tensor, round: int) -> Tensor:
        return self.resume(model, round, {})

    def resume(self, model: Tensor, round: int, kept: dict[str, Tensor]) -> Tensor:
        """`train`, with the moments in `kept` if clients keep theirs."""
        if not kept and Schedule(optimizer=self.trainer.settings.optimizer).keeps_moments:
            kept |= state_for_moments(1, self.trainer.network.trainable, model.device)
        ptr, clients = self.labels.new_tensor([0, len(self.labels)]), self.trainer.samples
        own = replace(clients, inputs=self.read(), labels=self.labels, ptr=ptr, noise=clients.noise.new_zeros(1))
        trained = replace(self.trainer, samples=own).train(
            self.complete(model)[None], ptr[:1], round, Recipe(stream=self.name), Lesson(state=kept)
        )
        return trained[0, : len(model)] - model


def at_most(labels: Tensor, per_class: int, keys: Tensor) -> Tensor:
    """The places of up to `per_class` samples of each class, ascending. The lowest keys win."""
    order = keys.argsort()
    grouped, by_class = labels[order].sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(grouped, grouped)
    return order[by_class[ranks < per_class]].sort().values


def noise_inputs(trainer: Trainer, count: int, draw: int) -> Tensor:
    """Uniform over the pixels' range, or over the unit cube of a table's normalised columns."""
    samples = trainer.samples
    shape = samples.inputs.shape[1:]
    keys = sample_draws.keys_of(trainer.seed, "noise inputs", draw, items=torch.arange(count, device=samples.device))
    raw = sample_draws.uniform(keys, "inputs", shape.numel()).view(count, *shape)
    return samples.normalize(raw) if len(shape) == 3 else raw
