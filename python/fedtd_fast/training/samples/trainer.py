"""The trainer of models on images and tables."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.data.client_samples import ClientSamples
from fedtd_fast.training.samples.local_training import SampleTraining
from fedtd_fast.training.samples.model import SampleModel
from fedtd_fast.training.samples.recipe import Recipe
from fedtd_fast.training.trainer import Outputs, Training
from fedtd_fast.updates import DenseUpdates, Updates

# So many of a client's samples pass through its model at once, outside training.
SAMPLES_PER_PASS = 256


@dataclass(eq=False)
class SampleTrainer:
    name: str
    model: SampleModel
    augment: bool = False

    @property
    def moments_width(self) -> int:
        return self.model.network.trainable

    def update_bytes(self, clients: ClientSamples, ids: Tensor, models: Tensor, training: Training) -> Tensor:
        return torch.full((len(ids),), 4 * models.shape[1])

    def train(
        self, clients: ClientSamples, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        trained = self._trained(self.on(clients, training), ids, models.expand(len(ids), -1))
        outputs = self.run(clients, ids, trained, hidden=training.hidden) if training.outputs else None
        return DenseUpdates(trained.sub_(models)), outputs

    def on(self, clients: ClientSamples, training: Training) -> SampleTraining:
        return SampleTraining(clients, self.model, training, self.augment)

    @torch.no_grad()
    def run(self, clients: ClientSamples, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs:
        bounds, parts = torch.stack([clients.ptr[ids], clients.ptr[ids + 1]], 1).tolist(), []
        for model, (first, stop) in zip(models.expand(len(ids), -1), bounds, strict=True):
            for inputs in clients.inputs[first:stop].split(SAMPLES_PER_PASS) if stop > first else ():
                logits, units = self.model.run(model[None], inputs[None])
                parts.append(Outputs(logits[0].clone(), units[0].clone() if hidden else None))
        return Outputs.joined(parts)

    def _trained(self, local: SampleTraining, ids: Tensor, starts: Tensor) -> Tensor:
        return local.train(starts, ids, local.training.round, Recipe(stream=local.training.stream))
