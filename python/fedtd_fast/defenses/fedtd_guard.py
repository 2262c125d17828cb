"""fedtd-guard, our own defense and no paper's. docs/guard.md has the threat model and the evidence.

The model learns from each node's own features, so no attached trigger can be trained into it. The graph returns at
prediction time as votes of bounded weight, which medians of the clients' reports set. Against a trigger in a node's own
features, a jury of the clients' own linear classifiers can veto a class, and enough neighbours outvote the node.
"""

import math
import weakref
from dataclasses import dataclass, field
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Defense, Local, Needs, Objective, Reports, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, jurors, numerics, survey
from fedtd_fast.defenses.parts.court import Court, why_no_jury
from fedtd_fast.models.guards import MAX_HOPS, MAX_TRUST, NeighbourVotes, alone
from fedtd_fast.ops.features import MAX_LENGTH
from fedtd_fast.ops.mirror import on_host, positions
from fedtd_fast.ops.objectives import LabelPrior
from fedtd_fast.settings import Count, NonNegative
from fedtd_fast.updates import DenseUpdates

# Keeps every class possible.
LEAST_REST = 1e-6
# Logits are cooled until a typical node's best class leads its second by this much.
MARGIN = 4
# Votes weigh more, up to four times, where nodes' own features say less than this, and less where they say more.
USUAL_SKILL = 0.8
# Twice, since attackers deny the surplus and honest clients see only what passes their sampling error.
SURPLUS_TAKEN = 2
SHARED_SEATS = (
    f"With more than {jurors.SEATS} clients, each of the guard's jurors is the mean of several clients' classifiers. "
    "A few liars who reach most jurors can then switch the jury off."
)


@dataclass
class FedTDGuard(Defense):
    """`trust` is the most that neighbours weigh, in logits, on a dense homophilous graph with features of usual use."""

    kinds = ("graph",)
    limited_because = "it has a node's neighbours vote on the node's label"
    feature_names = ("Length of the update", "Reported homophily")
    needs = Needs.REPORTS | Needs.RECEIVED_OUTPUTS | Needs.HISTORY

    trust: Annotated[float, Field(ge=0, le=MAX_TRUST)] = 12.0
    """The scale of the neighbours' weight, in logits. Less is safer, and less accurate where edges matter."""
    hops: Annotated[int, Field(ge=1, le=MAX_HOPS)] = 8
    """Rounds of voting."""
    length: Annotated[float, Field(ge=0, le=MAX_LENGTH)] = 10.0
    """The length of a row of features. With 0, rows stay as they are."""
    label_prior: bool = True
    """Take class shares out in training, and put the common ones back in prediction."""
    clip: bool = True
    """Clip updates to the median length among clients that have training nodes."""
    median_head: bool = False
    """Aggregate the output layer by its coordinate-wise median."""
    calibrate: bool = True
    """Fit the votes to the model's confidence, its errors and the graph's density, and lower classes that are predicted
    too often."""
    jury: bool = True
    """Let the median of the clients' own linear classifiers veto a class that a node's features do not bear out."""
    leeway: NonNegative = 0.8
    """The jury lets a class pass up to so many deviations from the class's own nodes. Less is safer, and costs more."""
    own_votes: NonNegative = 6.0
    """A node's own features count for at most so many neighbours' votes. With 0, there is no limit."""
    certify_edges: Count = 1
    """The new edges at each node that the certificate allows for."""

    _court: Court | None = field(init=False, repr=False, default=None)
    _surveys: weakref.WeakKeyDictionary[ClientGraphs, survey.Survey] = field(
        init=False, repr=False, default_factory=weakref.WeakKeyDictionary
    )

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if self.jury and (reason := why_no_jury(setup)):
            self.result_notes = (f"The guard has no jury against triggers in nodes' own features: {reason}.",)
        elif self.jury:
            self._court = Court(setup)
            self.result_notes = (SHARED_SEATS,) if setup.clients > jurors.SEATS else ()

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        return alone(clients, self.length)

    def objective(self) -> Objective | None:
        return LabelPrior() if self.label_prior else None

    def broadcast(self) -> dict[str, Tensor]:
        return {"jurors": self.state["jurors"]} if "jurors" in self.state else {}

    def report(self, local: Local) -> Reports:
        if local.clients not in self._surveys:
            self._surveys[local.clients] = survey.Survey(local.clients, self.setup.layout.classes)
        surveyed = self._surveys[local.clients]
        reports = surveyed.of_graphs(local.ids) | (self._court.report(local, self.state) if self._court else {})
        return reports | (surveyed.of_model(local.ids, local.logits) if self.calibrate else {})

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        by_class = (self.setup.layout.classes,)
        shapes: dict[str, tuple[int | None, ...]] = {"homophily": (), "shares": by_class}
        shapes |= self._court.report_shapes() if self._court else {}
        return shapes | ({"reach": (), "doubt": (), "margin": (), "surplus": by_class} if self.calibrate else {})

    def aggregate(self, round: Round) -> Verdict:
        # Every client's latest report counts, because attackers can be the majority of one small round. An unknown
        # homophily counts as 0, or a few liars could outnumber the few who know theirs.
        others = self._court.hear(round, self.state) if self._court else round.reports
        for name, values in others.items():
            latest = self.state.get(name, values.new_full((self.setup.clients, *values.shape[1:]), math.nan))
            most = survey.WIDEST if name in ("margin", "surplus") else 1
            self.state[name] = latest.index_copy(0, round.clients, values.clamp(0, most))
        norms = round.updates.norms()
        # A client with nothing to train on sends only weight decay, and would drag the bound to zero.
        with_data = positions(on_host(round.sizes) > 0, norms.device)
        typical = numerics.median(norms[with_data]) if len(with_data) else norms.max()
        factors = combiners.clip_factors(norms, typical if self.clip else norms.max())
        features = torch.stack([norms, round.reports["homophily"]], 1)
        verdict = combiners.weighted_sum(round, factors / len(norms), features=features)
        if self.median_head and len(with_data):
            # Only the output layer: in the first, a median would erase every feature that most clients lack.
            for entry in filter(None, (self.setup.layout.head, self.setup.layout.head_bias)):
                clipped = (round.updates.columns(entry.start, entry.stop) * factors[:, None]).float()[with_data]
                median = DenseUpdates(clipped).trimmed_mean((len(with_data) - 1) // 2)
                verdict.model[entry.start : entry.stop] = round.model[entry.start : entry.stop] + median
        return verdict

    def guard(self) -> NeighbourVotes:
        # Where few nodes have neighbours, votes gain little and a trigger's would be the only ones.
        trust = self.trust * self._agreement() * math.sqrt(self._median("reach", 1))
        skill = max(1 - self._median("doubt", 1 - USUAL_SKILL), USUAL_SKILL / 2)
        trust = min(MAX_TRUST, trust * (USUAL_SKILL / skill) ** 2)
        temperature = max(1.0, self._median("margin", 0) / MARGIN)
        prior = self._log_prior()
        surplus = self._surplus(prior, temperature)
        votes = trust, self.hops, self.length, prior, temperature, surplus, self.certify_edges, self.own_votes
        return NeighbourVotes(*votes, *(self._court.jury(self.state, self.leeway) if self._court else ()))

    def _surplus(self, log_prior: tuple[float, ...], temperature: float) -> tuple[float, ...]:
        """Attackers can raise a class on every node with updates of honest length, and this takes that back.

        Training on balanced logits makes a rare class too common as well, but the prior already answers that part.
        """
        if "surplus" not in self.state:
            return ()
        surplus = numerics.median(self.state["surplus"].cpu().double()[self.state["margin"].cpu().isfinite()])
        prior = surplus.new_tensor(log_prior or 0)
        answered = (prior.median() - prior).clamp(min=0)
        excess = (surplus / temperature - answered).clamp(min=0)
        # Under skew, a weak model gives a client too many of every class that it lacks. These are lower medians.
        usual = excess.median() + 2 * (excess - excess.median()).abs().median()
        return tuple((SURPLUS_TAKEN * (excess - usual).clamp(min=0)).tolist())

    def _median(self, report: str, unreported: float) -> float:
        return float(self.state[report].nanmedian()) if report in self.state else unreported

    def _agreement(self) -> float:
        """The median homophily, from 0 at chance to 1."""
        if self.setup.layout.classes < 2:
            return 0.0
        chance = 1 / self.setup.layout.classes
        return max(0.0, (self._median("homophily", 0) - chance) / (1 - chance))

    def _log_prior(self) -> tuple[float, ...]:
        """Training takes out every client's class shares, so the part that they have in common must go back in.

        Under skew the medians add up to less than 1, and the rest is spread evenly.
        """
        if "shares" not in self.state or not self.label_prior:
            return ()
        medians = self.state["shares"].cpu().nanmedian(0).values.double()
        return tuple((medians + (1 - medians.sum()).clamp(min=LEAST_REST) / len(medians)).log().tolist())
