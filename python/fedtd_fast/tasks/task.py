"""What a round asks of a task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fedtd_fast import seeds, settings
from fedtd_fast.attacks.base import Attack
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import ReferenceData
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.evaluation.scores import Scores, Undefined
from fedtd_fast.models.layout import Layout
from fedtd_fast.training.settings import TrainSettings
from fedtd_fast.training.trainer import Objective, Trainer, Training

# Client numbers -> the whole models that those clients use
ModelsOf = Callable[[Tensor], Tensor]


class Task(ABC):
    """Built as `Task(config, data, defense, device)`, which must be quick: slow work belongs in `arm`.

    `clients` is the clean training data. `judged` is the leading part of `layout` that defenses see, and `model` the
    global model of the round in play. `plain` is a round of training with no defense's part in it.
    """

    settings_class: ClassVar[type[TrainSettings]]

    clients: Any
    trainer: Trainer
    engine_reason: str

    def __init__(self, config: Config, defense: Chain) -> None:
        self.config, self.defense, self.notes = config, defense, list[str]()
        self.train: Any = self.train_settings(config)
        self.plain = Training(config.seed, 0, self.train.schedule(config.local_epochs), self.train.terms() or None)

    def adopt(
        self, module: nn.Module, name: str, model_settings: dict[str, Any], classes: int, outputs: int | None = None
    ) -> None:
        """A subclass calls this once it has built the first model."""
        self.module, self.model_name, self.model_settings = module, name, model_settings
        self.layout = Layout.of(module, classes, outputs)
        self.judged = self.layout if self.train.judge_statistics else self.layout.without_statistics()
        self.untrained = self.layout.flatten(module)
        self.model = self.untrained.clone()
        variances = [entry.name for entry in self.judged.entries if entry.name.endswith("running_var")]
        self._is_variance = self.layout.columns(variances, self.model.device) if variances else None

    @classmethod
    def defaults(cls, config: Config, group: str) -> dict[str, Any]:
        """The settings of this group whose defaults depend on the run, such as on its protocol."""
        return {}

    @classmethod
    def train_settings(cls, config: Config) -> Any:
        return config.build(cls.settings_class, "train", cls.defaults(config, "train"))

    @property
    def settings(self) -> dict[str, Any]:
        """Every `model.*` and `train.*` setting, as resolved."""
        return self.model_settings | settings.values_of(self.train, "train")

    def complete(self, models: Tensor) -> Tensor:
        """Whole models, from as much as defenses see. The running statistics that they do not see are the round's."""
        if models.shape[-1] < len(self.model):
            return torch.cat([models.float(), self.model[models.shape[-1] :].expand(*models.shape[:-1], -1)], -1)
        # A scaled update can hold a negative variance.
        return models if self._is_variance is None else models.masked_fill(self._is_variance & (models < 0), 0)

    def hidden_units(self) -> int:
        """The width of what the model's last layer takes in."""
        largest = self.sizes(self.clients).argmax()[None]
        hidden = self.trainer.run(self.clients, largest, self.model[None], hidden=True).hidden
        assert hidden is not None
        return hidden.shape[1]

    # Training

    @abstractmethod
    def arm(self, attack: Attack | None, attackers: Tensor) -> None:
        """Prepares the attack for these client numbers."""

    @abstractmethod
    def trainer_with(self, hooks: Sequence[str]) -> tuple[Trainer, str]:
        """A further trainer that can also run these hooks and shares `trainer`'s moments, and why it was chosen."""

    def attackers_trainer(self) -> Trainer | None:
        """The trainer of active attackers, if their attack changes how they train and not only their data."""
        return None

    @abstractmethod
    def poisoned(self, round: int, attackers: Tensor | None) -> Any:
        """All clients' data in a round. `attackers` are those who take part, or None if the attack is not active."""

    def as_trained(self, clients: Any) -> Any:
        """The data as the defense has clients train on them."""
        return clients

    def objective(self) -> Objective | None:
        return self.defense.objective(self.train.terms())

    def attackers_starts(self, models: Tensor, mine: Tensor) -> Tensor:
        """What participants train from while the attack is active. `mine` flags the attackers among them."""
        return models

    @abstractmethod
    def sizes(self, clients: Any) -> Tensor:
        """How many rows each client has to train on."""

    def stand_in(self, sources: Tensor, whole: int, defense: Chain, seed: int) -> Self:
        """The same task, not yet armed, in which client i holds the clean data of `sources[i]`. After the first
        `whole`, each holds a random sample of them."""
        task = copy.copy(self)
        task.config, task.plain = replace(self.config, seed=seed), replace(self.plain, seed=seed)
        task.defense, task.notes = defense, []
        task.clients = task.resampled(self.clients.select(sources), whole)
        task.trainer = self.trainer_with([])[0]
        return task

    @abstractmethod
    def resampled(self, clients: Any, whole: int) -> Any:
        """With the training rows of all but the first `whole` clients sampled at random."""

    def redrawn_rows(self, clients: Any, whole: int) -> Tensor:
        """For `resampled`: as many of each client's rows, drawn with replacement, so that it takes as many steps."""
        owners, ptr = clients.owners(), clients.ptr.long()
        luck = torch.rand(len(owners), generator=seeds.torch_rng(self.config.seed, "resampled"), dtype=torch.float64)
        drawn = ptr[owners] + (luck.to(owners.device) * ptr.diff()[owners]).long()
        return drawn.where(owners >= whole, torch.arange(len(owners), device=owners.device))

    @abstractmethod
    def identity(self) -> Any:
        """All that clean training depends on, beside the settings and the dataset, as JSON."""

    # Scores. With `models_of`, clients are scored by models of their own.

    @abstractmethod
    def evaluate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores: ...

    @abstractmethod
    def validate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores:
        """The same scores on data that are neither trained on nor used by `evaluate`, for choosing settings."""

    @abstractmethod
    def evaluate_untrained(self) -> Scores:
        """The clean scores of the model as it was built, before any warm-up."""

    def attack_success_on_honest(self, model: Tensor, models_of: ModelsOf | None = None) -> float:
        """On the honest clients' test data of other classes than the target."""
        raise Undefined("the test data belong to no client")

    @abstractmethod
    def label_counts(self) -> Tensor:
        """Clients x classes: how many clean training samples each has."""

    # What defenses may ask for

    @abstractmethod
    def root(self, size: int) -> ReferenceData: ...

    @abstractmethod
    def validator(self, client: int, per_class: int | None) -> ReferenceData: ...

    @abstractmethod
    def noise(self, count: int, draw: int) -> ReferenceData: ...

    @abstractmethod
    def export(self, model: Tensor) -> dict[str, Tensor]:
        """The model as a state dict on the CPU."""
