"""Lets an attack on samples decide how its clients train."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from fedtd_fast.attacks.samples import SampleAttack
from fedtd_fast.training.samples.local_training import SampleTraining
from fedtd_fast.training.samples.recipe import Recipe, SampleBatch
from fedtd_fast.training.samples.trainer import SampleTrainer


@dataclass(eq=False, kw_only=True)
class AttackersTrainer(SampleTrainer):
    attack: SampleAttack

    def _trained(self, local: SampleTraining, ids: Tensor, starts: Tensor) -> Tensor:
        return self.attack.train(local.training.round, starts, ids, _Tries(local))


@dataclass(frozen=True, eq=False)
class _Tries:
    """However often an attack trains a client, each try starts from what it had kept, and the last try's is kept."""

    local: SampleTraining
    _before: dict[int, list[Tensor]] = field(default_factory=dict)

    def train(self, starts: Tensor, clients: Tensor, round: int, recipe: Recipe) -> Tensor:
        training = self.local.training
        kept = [rows for hooks in training.hooks for rows in hooks.own.values()]
        kept += [] if training.moments is None else [training.moments.values, training.moments.steps]
        for client in clients.tolist() if kept else ():
            before = self._before.setdefault(client, [rows[client].clone() for rows in kept])
            for rows, row in zip(kept, before, strict=True):
                rows[client] = row
        return self.local.train(starts, clients, round, recipe)

    def batches(self, client: int, round: int, epoch: int, stream: str) -> Iterator[SampleBatch]:
        return self.local.batches(client, round, epoch, stream)
