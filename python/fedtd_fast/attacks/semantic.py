"""The semantic backdoor (Bagdasaryan et al., AISTATS 2020): a natural subgroup of one class is relabelled."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.rare_inputs import RareInputs
from fedtd_fast.data import sample_draws
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Index, Share, split_commas

GREEN_CARS = (
    *(389, 561, 874, 1605, 3378, 3678, 4528, 9744, 19165, 19500, 21422, 22984, 32941, 34287, 34385),
    *(36005, 37365, 37533, 38658, 38735, 39824, 40138, 41336, 41861, 47001, 47026, 48003, 48030, 49163, 49588),
)
AUTOMOBILE = 1


@dataclass
class Semantic(RareInputs):
    """`subgroup` lists places in the published training set, and ends up as those that the data at hand contain.

    No client holds them. The share `test_share` is kept from the attackers too, and is scored in augmented `copies`.
    """

    subgroup: Annotated[tuple[Index, ...], BeforeValidator(split_commas)] = GREEN_CARS
    """Places in the published training set, all of one class."""
    test_share: Share = 0.3
    """The share of them that is kept for scoring."""
    copies: Annotated[int, Field(ge=1, le=1000)] = 100
    """Augmented copies of each that is scored."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        clients, rows = self.setup.clients, self.withheld().nonzero().flatten()
        # Under `partition.overlap` a sample has a copy on every client, and must not end up on both sides of the split.
        places, order = clients.index[rows].sort(stable=True)
        rows = rows[order[places.diff(prepend=places.new_full((1,), -1)) > 0]]
        classes = clients.labels[rows].unique().tolist()
        if self.subgroup == GREEN_CARS and (classes != [AUTOMOBILE] or clients.inputs.shape[1:] != (3, 32, 32)):
            raise InputError(
                "the default subgroup is CIFAR-10's green cars, which these data lack: set attack.subgroup."
            )
        if len(rows) < 2 or len(classes) != 1 or classes[0] == self.target:
            raise InputError(
                "attack.subgroup needs at least 2 training samples of one class other than attack.target, "
                f"but these data hold {len(rows)} of them, in the classes {classes}."
            )
        self.subgroup, self.true_class = tuple(clients.index[rows].tolist()), classes[0]
        shuffled = clients.inputs[rows[seeds.numpy_rng(setup.seed, "subgroup").permutation(len(rows))]]
        tested = min(max(1, round(self.test_share * len(rows))), len(rows) - 1)
        copies = shuffled[:tested].repeat_interleave(self.copies if self.augment and shuffled.dim() == 4 else 1, 0)
        keys = sample_draws.keys_of(setup.seed, "copies", items=torch.arange(len(copies), device=clients.device))
        self.pool = shuffled[tested:]
        self.held_out = self.augmented(copies, keys)

    def withheld(self) -> Tensor:
        index = self.setup.clients.index
        return torch.isin(index, index.new_tensor(self.subgroup))
