"""What the edge-case and semantic attacks share: natural inputs that only attackers hold, and no pattern."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedtd_fast.attacks.samples import LocalTrainer, SampleAttack, SampleBatch
from fedtd_fast.data import sample_draws
from fedtd_fast.settings import Index


@dataclass
class RareInputs(SampleAttack):
    """Subclasses set the attackers' `pool`, the `held_out` inputs that score the attack, and the class of both."""

    target: Index = 2
    augment: bool = True
    """Crop and flip the rare images at random."""

    pool: Tensor = field(init=False, repr=False)
    held_out: Tensor = field(init=False, repr=False)
    true_class: int = field(init=False, repr=False)
    _drawn: Tensor = field(init=False, repr=False)
    _clients: Tensor = field(init=False, repr=False)

    def trigger(self, inputs: Tensor) -> Tensor:
        return inputs.clone()

    def test_cases(self, inputs: Tensor, labels: Tensor, *, validating: bool) -> tuple[Tensor, Tensor]:
        cases = self.pool if validating else self.held_out
        return cases, labels.new_full((len(cases),), self.true_class)

    def adapt(self, round: int, model: Tensor, clients: Tensor, trainer: LocalTrainer) -> None:
        """Each attacker puts the pool in an order of its own for the round."""
        keys = sample_draws.keys_of(self.setup.seed, "rare inputs", round, items=clients)
        places = torch.arange(len(self.pool), device=clients.device)
        self._clients, self._drawn = clients, sample_draws.derive(keys[:, None], places).argsort(1)

    def bait(self, batch: SampleBatch) -> Tensor:
        orders = self._drawn[torch.searchsorted(self._clients, batch.clients)]
        rare = self.pool[orders.gather(1, batch.places % len(self.pool))]
        return self.augmented(rare, batch.keys)

    def augmented(self, inputs: Tensor, keys: Tensor) -> Tensor:
        if not self.augment or self.pool.dim() != 4:
            return inputs
        clients = self.setup.clients
        return sample_draws.crop_and_flip(inputs, keys, -clients.mean / clients.std)
