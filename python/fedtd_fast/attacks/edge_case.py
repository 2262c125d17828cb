"""The edge-case attack (Wang et al., NeurIPS 2020): mislabelled photographs of Southwest planes."""

from dataclasses import dataclass, replace

from torch import Tensor

from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.rare_inputs import RareInputs
from fedtd_fast.attacks.samples import Recipe, SampleBatch
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Positive, Share

AIRPLANE = 0


@dataclass
class EdgeCase(RareInputs):
    """Rare images replace the share `poison_rate` of an attacker's data: all in the study, a fifth in the original.

    With a `radius`, every step ends with a projection into that ball around the global model.
    """

    kinds = ("image",)

    poison_rate: Share = 1.0
    """The share of an attacker's data that rare images replace."""
    radius: Positive | None = None
    """Every step ends within this distance of the global model. Unset, there is no projection."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        self.pool, self.held_out = (part.to(setup.clients.device) for part in self.setup.edge_cases())
        self.true_class = AIRPLANE
        if self.target == AIRPLANE:
            raise InputError(f"attack.target is {AIRPLANE}, which is the true class of the edge cases.")

    def victims(self, batch: SampleBatch) -> Tensor:
        ptr = self.setup.clients.ptr
        return batch.places < self.share_of(ptr[batch.clients + 1] - ptr[batch.clients])[:, None]

    def recipe(self) -> Recipe:
        return replace(super().recipe(), project=None if self.radius is None else self._project)

    def _project(self, weights: Tensor, starts: Tensor) -> None:
        assert self.radius is not None
        weights.sub_(starts).renorm_(2, 0, self.radius).add_(starts)
