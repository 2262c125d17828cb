"""What the round loop asks of a kind of data. Graphs and samples (images, tables) each have one task."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from fedtd_fast.attacks.base import Attack
from fedtd_fast.defenses.base import Defense, Site
from fedtd_fast.engine.selection import Draw
from fedtd_fast.engine.server import Upload
from fedtd_fast.evaluation.scores import Scores, Undefined
from fedtd_fast.models.layout import Layout
from fedtd_fast.training.server_optimizer import ServerOptimizer


class Task(ABC):
    """Built as `Task(config, data, defense, device)`, which must be quick: slow work belongs in `arm`.

    `settings` holds every `model.*` and `train.*` setting as resolved, and `state` whatever changes between rounds.
    `judged` is the leading part of `layout` that defenses see. The columns `private` never leave a client.
    """

    engine: str
    engine_reason: str = ""
    notes: tuple[str, ...] = ()
    model_name: str
    layout: Layout
    judged: Layout
    settings: dict[str, Any]
    state: dict[str, Tensor]
    defense: Defense
    server_optimizer: ServerOptimizer
    private: Tensor | None = None
    attacker_draw: Draw = "random"

    @abstractmethod
    def arm(self, attack: Attack | None, attackers: Tensor) -> Tensor:
        """Prepares the attack for these client numbers, and returns the model that the first round starts from."""

    @abstractmethod
    def train(self, round: int, model: Tensor, ids: Tensor) -> Upload:
        """Trains the clients `ids` (ascending), with whatever the attack does to their data, updates and reports.

        The updates have the width of `judged`.
        """

    @abstractmethod
    def evaluate(self, model: Tensor) -> Scores: ...

    @abstractmethod
    def validate(self, model: Tensor) -> Scores:
        """The same scores on data that `evaluate` never uses, for choosing settings."""

    def evaluate_untrained(self) -> Scores:
        """The clean scores of the model as it was built, before any warm-up."""
        return Scores(None, None)

    def attack_success_on_honest(self, model: Tensor) -> float:
        """On the honest clients' test data of other classes than the target."""
        raise Undefined("the test data belong to no client")

    @abstractmethod
    def label_counts(self) -> Tensor:
        """Clients x classes: how many clean training samples each has."""

    @abstractmethod
    def root(self, size: int) -> Site: ...

    @abstractmethod
    def validator(self, client: int, per_class: int | None) -> Site: ...

    @abstractmethod
    def noise(self, count: int, draw: int) -> Site: ...

    @abstractmethod
    def export(self, model: Tensor) -> dict[str, Tensor]:
        """The model as a state dict on the CPU."""
