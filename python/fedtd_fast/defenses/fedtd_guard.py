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

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses.base import Defense, Local, Needs, Objective, Reports, Round, Verdict
from fedtd_fast.defenses.fedtd import label_homophily
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.models.guards import MAX_HOPS, MAX_TRUST, NeighbourVotes
from fedtd_fast.ops.features import MAX_LENGTH
from fedtd_fast.ops.mirror import on_host, positions
from fedtd_fast.ops.objectives import LabelPrior
from fedtd_fast.updates import DenseUpdates

# Keeps every class possible.
LEAST_REST = 1e-6


@dataclass
class FedTDGuard(Defense):
    """`trust` is the most that neighbours can weigh, in logits, which they do on a perfectly homophilous graph."""

    kinds = ("graph",)
    limited_because = "it has a node's neighbours vote on the node's label"
    needs = Needs.REPORTS | Needs.HISTORY

    trust: Annotated[float, Field(ge=0, le=MAX_TRUST)] = 8.0
    hops: Annotated[int, Field(ge=1, le=MAX_HOPS)] = 8
    length: Annotated[float, Field(ge=0, le=MAX_LENGTH)] = 10.0
    label_prior: bool = True
    clip: bool = True
    median_head: bool = False

    _alone: weakref.WeakKeyDictionary[ClientGraphs, ClientGraphs] = field(
        init=False, repr=False, default_factory=weakref.WeakKeyDictionary
    )
    _reports: weakref.WeakKeyDictionary[ClientGraphs, Reports] = field(
        init=False, repr=False, default_factory=weakref.WeakKeyDictionary
    )

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        if clients not in self._alone:
            self._alone[clients] = self.guard().alone(clients)
        return self._alone[clients]

    def objective(self) -> Objective | None:
        return LabelPrior() if self.label_prior else None

    def report(self, local: Local) -> Reports:
        clients = local.clients
        if clients not in self._reports:
            shape = len(clients), self.setup.layout.classes
            owners, training = clients.graph.graph_of_node(), clients.has_role(Role.TRAIN)
            shares = LabelPrior.offsets(clients.labels, training, owners, shape).double().softmax(1).float()
            self._reports[clients] = {"homophily": label_homophily(clients), "shares": shares}
        return {name: values[local.ids] for name, values in self._reports[clients].items()}

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {"homophily": (), "shares": (self.setup.layout.classes,)}

    @combiners.plain_sum
    def aggregate(self, round: Round) -> Verdict:
        # Every client's latest report counts, because attackers can be the majority of one small round. An unknown
        # homophily counts as 0, or a few liars could outnumber the few who know theirs.
        for name, values in round.reports.items():
            latest = self.state.get(name, values.new_full((self.setup.clients, *values.shape[1:]), math.nan))
            self.state[name] = latest.index_copy(0, round.clients, values.clamp(0, 1))
        norms = round.updates.norms()
        # A client with nothing to train on sends only weight decay, and would drag the bound to zero.
        with_data = positions(on_host(round.sizes) > 0, norms.device)
        trained = norms[with_data]
        bound = numerics.median(trained) if self.clip and len(trained) else norms.max()
        factors = combiners.clip_factors(norms, bound)
        features = torch.stack([norms, round.reports["homophily"]], 1)
        verdict = combiners.weighted_sum(round, factors / len(norms), features=features)
        if self.median_head and len(trained):
            # Only the output layer: in the first, a median would erase every feature that most clients lack.
            for entry in filter(None, (self.setup.layout.head, self.setup.layout.head_bias)):
                clipped = (round.updates.columns(entry.start, entry.stop) * factors[:, None]).float()[with_data]
                median = DenseUpdates(clipped).trimmed_mean((len(trained) - 1) // 2)
                verdict.model[entry.start : entry.stop] = round.model[entry.start : entry.stop] + median
        return verdict

    def guard(self) -> NeighbourVotes:
        return NeighbourVotes(self.trust * self._agreement(), self.hops, self.length, self._log_prior())

    def _agreement(self) -> float:
        """The median homophily, from 0 at chance to 1."""
        if "homophily" not in self.state or self.setup.layout.classes < 2:
            return 0.0
        chance = 1 / self.setup.layout.classes
        return max(0.0, (float(self.state["homophily"].nanmedian()) - chance) / (1 - chance))

    def _log_prior(self) -> tuple[float, ...]:
        """Training takes out every client's class shares, so the part that they have in common must go back in.

        Under skew the medians add up to less than 1, and the rest is spread evenly.
        """
        if "shares" not in self.state or not self.label_prior:
            return ()
        medians = self.state["shares"].cpu().nanmedian(0).values.double()
        return tuple((medians + (1 - medians.sum()).clamp(min=LEAST_REST) / len(medians)).log().tolist())
