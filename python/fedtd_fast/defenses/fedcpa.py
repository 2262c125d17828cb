"""FedCPA (Han et al., ICCV 2023): trust clients whose most and least important parameters match the others'.

As in the authors' code, the correlation is Pearson's. It counts as 0 where it is undefined.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.defenses.parts.limits import count_of
from fedtd_fast.ops.order_statistics import row_ends
from fedtd_fast.ops.overlaps import overlap_sums

# Two sets per client, each an int32 position and a float32 value.
BYTES_PER_CRITICAL_PARAMETER = 16


@dataclass
class FedCPA(Defense):
    """`critical` is the share of the weights that is taken from each end."""

    needs = Needs.HISTORY
    feature_names = ("normality",)

    critical: Annotated[float, Field(gt=0, le=0.5)] = 0.01
    """The share of the weights that is taken from each end."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        weights = [e for e in setup.layout.entries if "bias" not in e.name and not e.is_statistic]
        spans = [torch.arange(entry.start, entry.stop) for entry in weights or setup.layout.entries]
        self._weights = torch.cat(spans).to(setup.device)
        self._count = max(1, count_of(len(self._weights), self.critical))
        # Twice over, because the round's updates may hold half of the budget.
        size = 2 * BYTES_PER_CRITICAL_PARAMETER * (setup.participants + 1) * self._count
        memory.require(size, "FedCPA's critical parameters")

    def aggregate(self, round: Round) -> Verdict:
        present, model = len(round.updates), round.model
        # From the second round on, the global model is compared too, and weighs as much as all peers together.
        shares = torch.ones(present + ("previous" in self.state), dtype=torch.float64, device=model.device)
        shares[:present] = 1 / present
        values = model.new_empty(2, len(shares), self._count)
        positions = torch.empty_like(values, dtype=torch.int32)
        for run, block in round.updates.row_blocks():
            for rows in numerics.cache_blocks(len(block), 4 * block.shape[1]):
                own = slice(run.start + rows.start, run.start + rows.stop)
                positions[:, own], values[:, own] = self._critical(block[rows], model + block[rows])
        if "previous" in self.state:
            positions[:, -1:], values[:, -1:] = self._critical((model - self.state["previous"])[None], model[None])
        self.state["previous"] = model.clone()
        top, bottom = (overlap_sums(positions[end], values[end], len(self._weights), shares) for end in (0, 1))
        normality = (top + bottom) / 2
        trust = numerics.logit_weights(numerics.unit_interval(normality[:present]))
        return combiners.weighted_sum(round, trust / trust.count_nonzero(), trust > 0, normality[:present])

    def _critical(self, changes: Tensor, models: Tensor) -> tuple[Tensor, Tensor]:
        """The positions and importances of each row's top and bottom sets: both 2 x rows x count."""
        importance = (changes * models).abs_().nan_to_num_().index_select(1, self._weights)
        indices = row_ends(importance, self._count)
        return indices, importance.expand(2, -1, -1).gather(2, indices.long())
