"""FedCPA (Han et al., ICCV 2023): trust clients whose most and least important parameters match the others'.

As in the authors' code, the correlation is Pearson's. It counts as 0 where it is undefined.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedtd_fast import memory
from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.defenses.parts.limits import count_of

# Two sets per client, each an index and a value, with their copies while they are compared.
BYTES_PER_CRITICAL_PARAMETER = 64


@dataclass
class FedCPA(Defense):
    """`critical` is the share of the weights that is taken from each end."""

    needs = Needs.HISTORY

    critical: Annotated[float, Field(gt=0, le=0.5)] = 0.01

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        weights = [e for e in setup.layout.entries if "bias" not in e.name and not e.is_statistic]
        spans = [torch.arange(entry.start, entry.stop) for entry in weights or setup.layout.entries]
        self._weights = torch.cat(spans).to(setup.device)
        self._count = max(1, count_of(len(self._weights), self.critical))
        memory.require(BYTES_PER_CRITICAL_PARAMETER * setup.participants * self._count, "FedCPA's critical parameters")

    def aggregate(self, round: Round) -> Verdict:
        present, model = len(round.updates), round.model
        parts = [
            self._critical(block[rows], model + block[rows])
            for _, block in round.updates.row_blocks()
            for rows in numerics.cache_blocks(len(block), 4 * block.shape[1])
        ]
        # From the second round on, the global model is compared too, and weighs as much as all peers together.
        if "previous" in self.state:
            parts.append(self._critical((model - self.state["previous"])[None], model[None]))
        self.state["previous"] = model.clone()
        indices, values = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        shares = torch.ones(indices.shape[1], dtype=torch.float64, device=model.device)
        shares[:present] = 1 / present
        normality = (_similarities(indices[0], values[0], shares) + _similarities(indices[1], values[1], shares)) / 2
        trust = numerics.logit_weights(numerics.unit_interval(normality[:present]))
        return combiners.weighted_sum(round, trust / trust.count_nonzero(), trust > 0, normality[:present])

    def _critical(self, changes: Tensor, models: Tensor) -> tuple[Tensor, Tensor]:
        """The positions and importances of each row's top and bottom sets: both 2 x rows x count."""
        importance = (changes * models).abs_().nan_to_num_().index_select(1, self._weights)
        ends = [numerics.largest(signed, self._count).nonzero()[:, 1] for signed in (importance, -importance)]
        indices = torch.stack(ends).view(2, len(changes), self._count)
        return indices, importance.expand(2, -1, -1).gather(2, indices)


def _similarities(indices: Tensor, values: Tensor, shares: Tensor) -> Tensor:
    """Σ_j shares[j]·(Jaccard + (1 + correlation)/2) over the other sets j, for each set.

    The sums over two sets' shared positions are products of the sparse sets with a dense table of a run of them.
    """
    positions, indices = indices.unique(return_inverse=True)
    values, (sets, size) = values.double(), indices.shape
    squares, total = values.square(), torch.zeros_like(shares)
    for run in memory.blocks(sets, 8 * (4 * len(positions) + 12 * sets)):
        ones = values.new_zeros(len(positions), run.stop - run.start).scatter_(0, indices[run].T, 1)
        others = torch.zeros_like(ones).scatter_(0, indices[run].T, values[run].T)
        shared, y, yy = (embedding_bag(indices, table, mode="sum") for table in (ones, others, others.square()))
        x, xx, xy = (
            embedding_bag(indices, table, mode="sum", per_sample_weights=own)
            for table, own in ((ones, values), (ones, squares), (others, values))
        )
        spreads = _scatter(shared, x, xx) * _scatter(shared, y, yy)
        correlation = numerics.ratio(shared * xy - x * y, spreads.sqrt()).clamp(-1, 1)
        similarity = shared / (2 * size - shared) + (1 + correlation) / 2
        similarity.diagonal(-run.start).zero_()
        total += numerics.row_sums(similarity * shares[run])
    return total


def _scatter(count: Tensor, sums: Tensor, squares: Tensor) -> Tensor:
    """n·Σx² − (Σx)², or 0 if the values are equal but for rounding."""
    scatter = count * squares - sums.square()
    return scatter * (scatter > numerics.ROUNDING * count * squares)
