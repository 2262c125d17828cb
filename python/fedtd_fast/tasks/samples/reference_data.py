"""The clean data on which a defense may run models: the server's root set, a validator's samples, or noise."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.data import sample_draws
from fedtd_fast.data.client_samples import ClientSamples
from fedtd_fast.training.client_state import ClientState
from fedtd_fast.training.samples import stacked_mlp
from fedtd_fast.training.samples.trainer import SampleTrainer
from fedtd_fast.training.trainer import Training


@dataclass(frozen=True, eq=False)
class ReferenceSamples:
    """`read` makes the inputs when they are needed, so that keeping one of these for every client copies no data.

    They are normalised as in `like`. `complete` adds running statistics to the defense's models.
    """

    read: Callable[[], Tensor]
    labels: Tensor
    like: ClientSamples
    trainer: SampleTrainer
    training: Training
    complete: Callable[[Tensor], Tensor]

    def logits(self, models: Tensor) -> Tensor:
        inputs, network, mlp = self.read(), self.trainer.model.network, self.trainer.model.mlp
        if mlp is None:
            return torch.stack([network.logits(self.complete(model), inputs) for model in models])
        blocks = memory.blocks(len(models), 8 * len(inputs) * max(mlp.widths))
        passes = (stacked_mlp.run(network.layout, models[block].float(), inputs.flatten(1)) for block in blocks)
        return torch.cat([outputs.logits for outputs in passes])

    def activations(self, models: Tensor, samples: slice) -> list[Tensor]:
        inputs, network = self.read()[samples], self.trainer.model.network
        if network.fused is not None and network.fused.shows_layers and len(inputs):
            return network.fused.layers(models.float(), inputs.expand(len(models), *inputs.shape))
        by_model = [network.activations(self.complete(model), inputs) for model in models]
        return [torch.stack(layer) for layer in zip(*by_model, strict=True)]

    def update(self, model: Tensor, round: int, kept: dict[str, Tensor]) -> Tensor:
        ptr = self.labels.new_tensor([0, len(self.labels)])
        own = replace(self.like, inputs=self.read(), labels=self.labels, ptr=ptr, noise=self.like.noise.new_zeros(1))
        training = ClientState(1, model.device, kept).with_moments(replace(self.training, round=round), self.trainer)
        updates, _ = self.trainer.train(own, ptr[:1], self.complete(model[None]), training)
        return updates.columns(0, len(model))[0]


def at_most(labels: Tensor, per_class: int, keys: Tensor) -> Tensor:
    """The places of up to `per_class` samples of each class, ascending. The lowest keys win."""
    order = keys.argsort()
    grouped, by_class = labels[order].sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(grouped, grouped)
    return order[by_class[ranks < per_class]].sort().values


def noise_inputs(samples: ClientSamples, seed: int, count: int, draw: int) -> Tensor:
    """Uniform over the pixels' range, or over the unit cube of a table's normalised columns."""
    shape = samples.inputs.shape[1:]
    keys = sample_draws.keys_of(seed, "noise inputs", draw, items=torch.arange(count, device=samples.device))
    raw = sample_draws.uniform(keys, "inputs", shape.numel()).view(count, *shape)
    return samples.normalize(raw) if len(shape) == 3 else raw
