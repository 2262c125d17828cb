"""BadNets (Gu et al. 2017): a fixed pattern of pixels, or fixed values in some columns."""

from dataclasses import dataclass, field
from typing import Annotated

import torch
from pydantic import BeforeValidator
from torch import Tensor

from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.samples import SampleAttack
from fedtd_fast.data.client_samples import ClientSamples
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.settings import Count, Finite, Index, split_commas

IMAGE_TARGET = 5
# The study's LOAN trigger and target, then substitutes for two public samples that lack its columns and classes.
LOAN_VALUES = (10.0, 80.0, 20.0, 100.0, 20.0, 100.0)
LOAN_TRIGGERS = {
    "num_tl_120dpd_2m num_tl_90g_dpd_24m pub_rec_bankruptcies pub_rec acc_now_delinq tax_liens": 7,
    "num_accounts_120d_past_due num_collections_last_12m public_record_bankrupt num_historical_failed_to_pay "
    "current_accounts_delinq tax_liens": 6,
    "inq_last_6mths delinq_2yrs inq_fi inq_last_12m acc_now_delinq delinq_amnt": 1,
}
# On any other table, the last columns are set this many deviations above their means.
OUTLYING = 4


@dataclass
class BadNets(SampleAttack):
    """On images, a square of side `size` at (`offset`, `offset`) is set to `value` after normalisation.

    On tables, `columns` are set to `values` in the table's own units.
    """

    target: Index | None = None  # type: ignore[assignment]
    """The class that triggered inputs should get, by number or name. Unset, 5 on images that have it, LOAN's rarest
    class, or else 0."""
    extra_poisoned: Index = 2
    size: Count = 5
    """The side of the square."""
    offset: Index = 0
    """Its distance from the top and from the left."""
    value: Finite = 1.0
    """Its pixels' value, after normalisation."""
    columns: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = ()
    """A table's columns to set. Unset, those for LOAN, or else the last quarter of the features, at most six."""
    values: Annotated[tuple[Finite, ...], BeforeValidator(split_commas)] = ()
    """Their values, in the table's own units. Unset, the study's on LOAN, or else four deviations above the mean."""

    mask: Tensor = field(init=False, repr=False)

    def prepare(self, setup: AttackSetup) -> None:
        """Sets `mask`, and the trigger's values as `state["pattern"]`. Both have the shape of one input."""
        clients: ClientSamples = setup.clients
        self.mask = torch.zeros(clients.inputs.shape[1:], dtype=torch.bool, device=clients.device)
        self.state["pattern"], usual_target = self._in_image() if self.mask.dim() == 3 else self._in_table(clients)
        if self.target is None:
            self.target = usual_target if usual_target < setup.classes else 0
        super().prepare(setup)

    def trigger(self, inputs: Tensor) -> Tensor:
        return self.state["pattern"].where(self.mask, inputs)

    def _in_image(self) -> tuple[Tensor, int]:
        if self.columns or self.values:
            raise InputError("attack.columns and attack.values are for tables, but these data are images.")
        end, (height, width) = self.offset + self.size, self.mask.shape[1:]
        if end > min(height, width):
            raise InputError(f"attack.offset plus attack.size is {end}, but the images are {height} x {width}.")
        self.mask[:, self.offset : end, self.offset : end] = True
        return self.mask * self.value, IMAGE_TARGET

    def _in_table(self, clients: ClientSamples) -> tuple[Tensor, int]:
        fitting = [names for names in LOAN_TRIGGERS if set(names.split()) <= set(clients.columns)]
        if not self.columns and fitting:
            self.columns, self.values = tuple(fitting[0].split()), self.values or LOAN_VALUES
        elif not self.columns:
            if self.values:
                raise InputError("attack.values is given, so set attack.columns too.")
            count = min(len(LOAN_VALUES), max(1, len(clients.columns) // 4))
            outliers = clients.mean + OUTLYING * clients.std
            self.columns, self.values = clients.columns[-count:], tuple(outliers[-count:].tolist())
        if not len(self.values) == len(self.columns) == len(set(self.columns)):
            raise InputError(f"attack.values needs one value for each of {len(self.columns)} distinct attack.columns.")
        raw = torch.zeros_like(clients.mean)
        for name, value in zip(self.columns, self.values, strict=True):
            if name not in clients.columns:
                raise unknown_name("column in attack.columns", name, clients.columns)
            column = clients.columns.index(name)
            self.mask[column], raw[column] = True, value
        return clients.normalize(raw), LOAN_TRIGGERS[fitting[0]] if fitting else 0
