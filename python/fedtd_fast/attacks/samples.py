"""What an attack on images or tables may do: poison batches, steer local training, and trigger test inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from fedtd_fast.attacks.base import Attack, AttackSetup
from fedtd_fast.attacks.victims import share_of
from fedtd_fast.config import Kind
from fedtd_fast.data.client_samples import ClientSamples
from fedtd_fast.settings import Count, Index, Positive, Share
from fedtd_fast.training.samples.recipe import Recipe as Recipe
from fedtd_fast.training.samples.recipe import SampleBatch as SampleBatch


class LocalTrainer(Protocol):
    def train(self, starts: Tensor, clients: Tensor, round: int, recipe: Recipe) -> Tensor:
        """Row k is the model of `clients[k]` after it has trained from `starts[k]`."""

    def batches(self, client: int, round: int, epoch: int, stream: str) -> Iterator[SampleBatch]:
        """One pass over a client's clean data, with K = 1."""


@dataclass(frozen=True)
class SampleSetup(AttackSetup):
    clients: ClientSamples
    edge_cases: Callable[[], tuple[Tensor, Tensor]]


@dataclass
class SampleAttack(Attack, ABC):
    """A new attack needs only `trigger`. `epochs` and `learning_rate` are the attackers' own, if given.

    Of a batch of B, the first ⌊poison_rate·B⌋ + `extra_poisoned` samples are poisoned, and none at a rate of 0.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("image", "table")

    poison_rate: Share = 0.2
    """Of a batch of B, ⌊this · B⌋ + `extra_poisoned` samples are poisoned. It is the non-IID study's PDR."""
    extra_poisoned: Index = 0
    """Further poisoned samples in a batch. The non-IID study's code has 2, which makes 14 of 64."""
    epochs: Count | None = None
    """The attackers' own local epochs. Unset, the run's."""
    learning_rate: Positive | None = None
    """The attackers' own learning rate. Unset, the run's."""

    setup: SampleSetup = field(init=False, repr=False)

    @abstractmethod
    def trigger(self, inputs: Tensor) -> Tensor:
        """A copy of the normalised inputs with the whole trigger. There may be several leading dimensions."""

    def test_cases(self, inputs: Tensor, labels: Tensor, *, validating: bool) -> tuple[Tensor, Tensor]:
        """The inputs on which the attack is scored, given clean ones, and their true labels."""
        return self.trigger(inputs), labels

    def withheld(self) -> Tensor | None:
        """Marks training samples that no client may hold."""
        return None

    def observe(self, model: Tensor) -> None:
        """Sees the global model at the start of every round, active or not."""

    def adapt(self, round: int, model: Tensor, clients: Tensor, trainer: LocalTrainer) -> None:
        """The joint work of an active round's attackers, of whom there is at least one, before they train."""

    def train(self, round: int, starts: Tensor, clients: Tensor, trainer: LocalTrainer) -> Tensor:
        """These attackers' models. A round's attackers may come in several calls, in ascending order."""
        return trainer.train(starts, clients, round, self.recipe())

    def recipe(self) -> Recipe:
        return Recipe(self.poison, epochs=self.epochs, learning_rate=self.learning_rate)

    def poison(self, batch: SampleBatch) -> SampleBatch:
        return batch.replaced(self.victims(batch), self.bait(batch), self.target)

    def bait(self, batch: SampleBatch) -> Tensor:
        """What each of the batch's inputs becomes if it is poisoned."""
        return self.trigger(batch.inputs)

    def victims(self, batch: SampleBatch) -> Tensor:
        return batch.first(self.share_of(batch.sizes) + (self.extra_poisoned if self.poison_rate else 0))

    def share_of(self, counts: Tensor) -> Tensor:
        return share_of(counts, self.poison_rate)

    def target_loss(self, logits: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, logits.new_full((len(logits),), self.target, dtype=torch.int64))

    def module_at(self, model: Tensor) -> nn.Module:
        """The attackers' one module, loaded with `model`, without dropout and with fixed statistics."""
        self.setup.layout.load(self.setup.module, model)
        return self.setup.module.eval()


def unit_rows(rows: Tensor) -> Tensor:
    """The gradient of each row's length, taken as 0 at the origin."""
    return nn.functional.normalize(rows, dim=-1)
