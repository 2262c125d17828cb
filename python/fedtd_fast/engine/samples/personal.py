"""Personalised learning: which model a client starts from, what it keeps to itself, and which model it uses.

Fine-tuning, FedPer (Arivazhagan et al. 2019), FedBN (Li et al., ICLR 2021) and Ditto (Li et al., ICML 2021).
What clients keep lies in the task's `state`. One that has not yet taken part uses the global model.
"""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Entry, Layout
from fedtd_fast.training.samples.recipe import Recipe
from fedtd_fast.training.samples.trainer import Trainer

State = dict[str, Tensor]


class Personalisation:
    """`private` lists the columns of the model that never leave a client."""

    def __init__(self, method: str | None, module: nn.Module, layout: Layout, device: torch.device) -> None:
        self.method = method
        private = torch.zeros(layout.size, dtype=torch.bool, device=device)
        for entry in _private_entries(method, module, layout):
            private[entry.start : entry.stop] = True
        self.private = private.nonzero().flatten()
        self._kept = torch.arange(layout.size, device=device) if method == "ditto" else self.private

    def initial_state(self, clients: int) -> State:
        if not len(self._kept):
            return {}
        memory.require(4 * clients * len(self._kept), f"keeping every client's own model for {self.method}")
        own = torch.zeros(clients, len(self._kept), device=self._kept.device)
        return {"own": own, "has_own": own.new_zeros(clients, dtype=torch.bool)}

    def starts(self, state: State, model: Tensor, clients: Tensor) -> Tensor:
        """The models from which these clients train their updates."""
        return self._stored(state, model, clients) if len(self.private) else model.expand(len(clients), -1)

    def withhold(self, state: State, model: Tensor, clients: Tensor, trained: Tensor) -> None:
        """Moves the private columns out of `trained`, and puts the global model's in their place."""
        if len(self.private):
            self._store(state, clients, trained)
            trained[:, self.private] = model[self.private]

    def train_own(self, state: State, model: Tensor, clients: Tensor, round: int, trainer: Trainer) -> None:
        """Ditto's second training: the client's own model v descends its loss plus λ/2·‖v - G‖²."""
        if self.method != "ditto":
            return

        def pull(gradients: Tensor, weights: Tensor, starts: Tensor) -> None:
            gradients.add_(weights - model[: weights.shape[1]], alpha=trainer.settings.ditto_lambda)

        recipe = Recipe(steer=pull, epochs=trainer.settings.personal_epochs, stream="ditto")
        for block in memory.blocks(len(clients), 4 * len(model)):
            own = self._stored(state, model, clients[block])
            self._store(state, clients[block], trainer.train(own, clients[block], round, recipe))

    def own_models(self, state: State, model: Tensor, clients: Tensor, trainer: Trainer) -> Tensor:
        if self.method != "fine-tune":
            return self._stored(state, model, clients)
        recipe = Recipe(epochs=trainer.settings.personal_epochs, stream="fine-tune")
        return trainer.train(model.expand(len(clients), -1), clients, 0, recipe)

    def _stored(self, state: State, model: Tensor, clients: Tensor) -> Tensor:
        models = model.repeat(len(clients), 1)
        models[:, self._kept] = state["own"][clients].where(state["has_own"][clients, None], model[self._kept])
        return models

    def _store(self, state: State, clients: Tensor, models: Tensor) -> None:
        """A client whose training diverged keeps what it had."""
        finite = models.isfinite().all(1)
        state["own"][clients[finite]] = models[:, self._kept][finite]
        state["has_own"][clients[finite]] = True


def _private_entries(method: str | None, module: nn.Module, layout: Layout) -> list[Entry]:
    if method == "fedper":
        return [entry for entry in (layout.head, layout.head_bias) if entry is not None]
    if method != "fedbn":
        return []
    norms = {name for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}
    entries = [entry for entry in layout.entries if entry.name.rpartition(".")[0] in norms]
    if not entries:
        raise InputError("train.personalize=fedbn needs a model with BatchNorm layers, such as resnet18.")
    return entries
