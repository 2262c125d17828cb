"""Cerberus Poisoning (Lyu et al., AAAI 2023): a tuned trigger, and models close to clean ones but unlike each other."""

import functools
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedtd_fast.attacks.badnets import BadNets
from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.samples import LocalTrainer, Recipe, unit_rows
from fedtd_fast.settings import NonNegative


@dataclass
class Cerp(BadNets):
    """The loss is CE + `alpha`·‖w - h‖ + `beta`·Σ cos(w, w'), where h is the attacker's clean model and w' those of the
    attackers who trained before it in the round. `step` and `radius` are in pixels that run from 0 to 1.
    """

    kinds = ("image",)

    alpha: NonNegative = 1e-4
    """The weight of the distance from the attacker's clean model."""
    beta: NonNegative = 1e-4
    """The weight of the cosines to other attackers' models."""
    step: NonNegative = 0.1
    """The trigger's learning rate, in pixels from 0 to 1."""
    radius: NonNegative = 10.0
    """How far the trigger may move from its start."""

    _initial: Tensor = field(init=False, repr=False)
    _peers: Tensor = field(init=False, repr=False)

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        self._initial = self._pixels()

    @torch.enable_grad()
    def adapt(self, round: int, model: Tensor, clients: Tensor, trainer: LocalTrainer) -> None:
        module, normalize, pixels = self.module_at(model), self.setup.clients.normalize, self._pixels()
        for client in clients.tolist():
            for batch in trainer.batches(client, round, 0, "cerp"):
                logits = module(normalize(pixels.requires_grad_()).where(self.mask, batch.inputs[0]))
                (gradient,) = torch.autograd.grad(self.target_loss(logits), pixels)
                moved = pixels.detach() - self.step * gradient.nan_to_num(0, 0, 0) - self._initial
                # The initial trigger lies in the box, so clamping keeps the result in the ball.
                pixels = (self._initial + moved[None].renorm(2, 0, self.radius)[0]).clamp(0, 1)
        self.state["pattern"] = normalize(pixels)
        self._peers = torch.zeros_like(model[: self.setup.layout.without_statistics().size])

    def train(self, round: int, starts: Tensor, clients: Tensor, trainer: LocalTrainer) -> Tensor:
        models, trainable = trainer.train(starts, clients, round, Recipe()), len(self._peers)
        for start, client, model in zip(starts.split(1), clients.split(1), models.split(1), strict=True):
            recipe = replace(self.recipe(), steer=functools.partial(self._regularise, model[:, :trainable]))
            model.copy_(trainer.train(start, client, round, recipe))
            self._peers += unit_rows(model[0, :trainable]).nan_to_num(0)
        return models

    def _regularise(self, clean: Tensor, gradients: Tensor, weights: Tensor, starts: Tensor) -> None:
        """`_peers` is the sum of the earlier models' directions, so the cosines add up to its product with ours."""
        direction = unit_rows(weights)
        across = (self._peers - direction * (direction @ self._peers)) / weights.norm()
        gradients.add_(unit_rows(weights - clean), alpha=self.alpha).add_(across, alpha=self.beta)

    def _pixels(self) -> Tensor:
        clients = self.setup.clients
        return (self.state["pattern"] * clients.std + clients.mean).clamp(0, 1)
