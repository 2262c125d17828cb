"""Which model a client starts from, what it keeps to itself, and which model it is scored by.

Fine-tuning, FedPer (Arivazhagan et al. 2019), FedBN (Li et al., ICLR 2021) and Ditto (Li et al., ICML 2021), and what
a defense asks for. A client that has not yet taken part uses the global model.
"""

import functools
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.tasks.task import ModelsOf, Task
from fedtd_fast.training.client_state import ClientState
from fedtd_fast.training.hooks import Method
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.step import Step
from fedtd_fast.training.trainer import Trainer, Training
from fedtd_fast.updates import DenseUpdates, Updates


@dataclass
class Ditto(Method):
    """A client's own model v descends its loss plus λ/2·‖v - G‖², where G is the global model."""

    weight: float

    def local_loss(self, step: Step) -> Tensor:
        return self.weight / 2 * step.squared_distance


class ClientModels:
    """`private` lists the columns of the model that never leave a client, or is None."""

    def __init__(self, task: Task, state: ClientState) -> None:
        self._task, self._state, self._method = task, state, task.train.personalize
        names = [*_private_names(task), *task.defense.private_parameters(task.layout)]
        self.private = task.layout.columns(names, task.model.device).nonzero().flatten() if names else None
        if self.private is not None:
            state.make_room("own", len(self.private), "Keeping every client's private parameters")
        if self._method == "ditto":
            state.make_room("ditto", task.layout.size, "Keeping every client's own model for ditto")
            self._pull = Hooks(Ditto(task.train.ditto_lambda))
            self._pulling_trainer = task.trainer_with(["train.personalize=ditto"])[0]

    def received(self, model: Tensor, ids: Tensor) -> Tensor:
        """The models that these clients begin a round with: one for all, or one each."""
        own = self._task.defense.client_models()
        models = model[None] if own is None else self._task.complete(own[ids])
        if self.private is not None:
            models = models.expand(len(ids), -1).clone()
            models[:, self.private] = self._state.recall("own", ids, model[self.private])
        return models

    def withheld(self, ids: Tensor, starts: Tensor, updates: Updates) -> Updates:
        """The updates with zeros in the private columns, which the clients keep."""
        if self.private is None:
            return updates
        changes = updates.columns(0, updates.shape[1])
        self._state.keep("own", ids, starts[:, self.private] + changes[:, self.private])
        return DenseUpdates(changes.index_fill(1, self.private, 0))

    def train_own(self, round: int, model: Tensor, ids: Tensor) -> None:
        """Ditto's second training."""
        if self._method == "ditto":
            training = replace(self._aside(round, "ditto"), hooks=(self._pull,), anchor=model[None])
            for block in memory.blocks(len(ids), 4 * len(model)):
                own = self._state.recall("ditto", ids[block], model)
                self._state.keep("ditto", ids[block], self._trained(self._pulling_trainer, ids[block], own, training))

    def for_scoring(self, model: Tensor) -> ModelsOf | None:
        """None if all clients use the global model."""
        personal = self._method or self.private is not None or self._task.defense.client_models() is not None
        return functools.partial(self._own_models, model) if personal else None

    def _own_models(self, model: Tensor, ids: Tensor) -> Tensor:
        models = self.received(model, ids)
        if self._method == "fine-tune":
            return self._trained(self._task.trainer, ids, models, self._aside(0, "fine-tune"))
        return self._state.recall("ditto", ids, models) if self._method == "ditto" else models.expand(len(ids), -1)

    def _aside(self, round: int, stream: str) -> Training:
        plain = self._task.plain
        schedule = replace(plain.schedule, steps=self._task.train.personal_epochs or plain.schedule.steps)
        return replace(plain, round=round, schedule=schedule, stream=stream)

    def _trained(self, trainer: Trainer, ids: Tensor, starts: Tensor, training: Training) -> Tensor:
        updates, _ = trainer.train(self._task.as_trained(self._task.clients), ids, starts, training)
        return starts + updates.columns(0, starts.shape[1])


def _private_names(task: Task) -> list[str]:
    layout = task.layout
    if task.train.personalize == "fedper":
        return [entry.name for entry in (layout.head, layout.head_bias) if entry is not None]
    if task.train.personalize != "fedbn":
        return []
    norms = {name for name, layer in task.module.named_modules() if isinstance(layer, _BatchNorm)}
    if not (names := [entry.name for entry in layout.entries if entry.name.rpartition(".")[0] in norms]):
        raise InputError("train.personalize=fedbn needs a model with BatchNorm layers, such as resnet18.")
    return names
