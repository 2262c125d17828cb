"""fedtd-guard, our own defense and no paper's. docs/guard.md has the threat model and the evidence.

The model learns from each node's own features, so no attached trigger can be trained into it. The graph returns at
prediction time as votes of bounded weight. FedTD's homophily report sets that weight, through a median.
"""

import math
import weakref
from dataclasses import dataclass, field
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Defense, Local, Needs, Objective, Reports, Round, Verdict
from fedtd_fast.defenses.fedtd import label_homophily
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.models.guards import MAX_HOPS, MAX_LENGTH, MAX_TRUST, NeighbourVotes
from fedtd_fast.ops.objectives import LabelPrior


@dataclass
class FedTDGuard(Defense):
    """`trust` is the most that neighbours can weigh, in logits, which they do on a perfectly homophilous graph."""

    kinds = ("graph",)
    needs = Needs.REPORTS | Needs.HISTORY

    trust: Annotated[float, Field(ge=0, le=MAX_TRUST)] = 8.0
    hops: Annotated[int, Field(ge=1, le=MAX_HOPS)] = 8
    length: Annotated[float, Field(ge=0, le=MAX_LENGTH)] = 10.0
    label_prior: bool = True
    clip: bool = True

    _alone: weakref.WeakKeyDictionary[ClientGraphs, ClientGraphs] = field(
        init=False, repr=False, default_factory=weakref.WeakKeyDictionary
    )
    _homophily: weakref.WeakKeyDictionary[ClientGraphs, Tensor] = field(
        init=False, repr=False, default_factory=weakref.WeakKeyDictionary
    )

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        if clients not in self._alone:
            self._alone[clients] = self.guard().alone(clients)
        return self._alone[clients]

    def objective(self) -> Objective | None:
        return LabelPrior() if self.label_prior else None

    def report(self, local: Local) -> Reports:
        if local.clients not in self._homophily:
            self._homophily[local.clients] = label_homophily(local.clients)
        return {"homophily": self._homophily[local.clients][local.ids]}

    def aggregate(self, round: Round) -> Verdict:
        # Every client's latest report counts, because attackers can be the majority of one small round. An unknown
        # homophily counts as 0, or a few liars could outnumber the few who know theirs.
        latest = self.state.get("homophily", round.model.new_full((self.setup.clients,), math.nan))
        self.state["homophily"] = latest.index_copy(0, round.clients, round.reports["homophily"].clamp(0, 1))
        norms = round.updates.norms()
        factors = combiners.clip_factors(norms, numerics.median(norms)) if self.clip else torch.ones_like(norms)
        features = torch.stack([norms, round.reports["homophily"]], 1)
        return combiners.weighted_sum(round, factors / len(norms), features=features)

    def guard(self) -> NeighbourVotes:
        return NeighbourVotes(self.trust * self._agreement(), self.hops, self.length)

    def _agreement(self) -> float:
        """The median homophily, from 0 at chance to 1."""
        if "homophily" not in self.state or self.setup.layout.classes < 2:
            return 0.0
        chance = 1 / self.setup.layout.classes
        return max(0.0, (float(self.state["homophily"].nanmedian()) - chance) / (1 - chance))
