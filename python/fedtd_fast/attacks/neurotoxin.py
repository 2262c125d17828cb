"""Neurotoxin (Zhang et al., ICML 2022): the backdoor hides in the coordinates that honest training moves least."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.attacks.badnets import BadNets
from fedtd_fast.attacks.base import WithoutCraftSettings
from fedtd_fast.attacks.crafts.constraints import Masked
from fedtd_fast.attacks.samples import LocalTrainer
from fedtd_fast.settings import Share


@dataclass
class Neurotoxin(WithoutCraftSettings, BadNets):
    """Only the share `kept` of the coordinates is trained: those in which the honest gradient is smallest.

    The `estimate` of that is the `gradient` on the clean data of the round's attackers, as in the authors' code, or
    the last global `update`, as in the paper. The gradient stands in before there has been an update.
    """

    limited_because = "give any trigger attack.craft=neurotoxin instead"

    craft: Literal["neurotoxin"] = field(default="neurotoxin", kw_only=True)
    kept: Share = 0.95
    """The share of the coordinates that is trained."""
    estimate: Literal["gradient", "update"] = "gradient"
    """Honest movement is read from the `gradient` on the clean data of the round's attackers, as in the authors' code,
    or from the last global `update`, as in the paper."""
    by_layer: bool = False
    """Take that share in each layer."""

    _update: Tensor | None = field(init=False, repr=False, default=None)

    def observe(self, model: Tensor) -> None:
        if self.estimate == "update":
            self._update = model - self.state["model"] if "model" in self.state else None
            self.state["model"] = model

    def adapt(self, round: int, model: Tensor, clients: Tensor, trainer: LocalTrainer) -> None:
        assert isinstance(self.crafter, Masked)
        self.crafter.avoid(
            self._clean_gradient(round, model, clients, trainer) if self._update is None else self._update
        )

    def make_craft(self) -> Masked:
        layout = self.setup.layout.without_statistics()
        parts = (
            [slice(entry.start, entry.stop) for entry in layout.entries] if self.by_layer else [slice(0, layout.size)]
        )
        return Masked(self.kept, parts, by_stand_ins=False)

    @torch.enable_grad()
    def _clean_gradient(self, round: int, model: Tensor, clients: Tensor, trainer: LocalTrainer) -> Tensor:
        module = self.module_at(model)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        total = torch.zeros_like(model[: self.setup.layout.without_statistics().size])
        for client in clients.tolist():
            for batch in trainer.batches(client, round, 0, "neurotoxin"):
                loss = functional.cross_entropy(module(batch.inputs[0]), batch.labels[0])
                parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
                total += torch.cat([part.flatten() for part in parts])
        return total
