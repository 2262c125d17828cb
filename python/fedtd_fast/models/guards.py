"""Guards: what a defense does around a graph model when it predicts. A guard is numbers, saved with the model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from fedtd_fast import memory, settings, threads
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.data.derived import derived
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.models import certificate, jury, premises
from fedtd_fast.ops.features import MAX_LENGTH
from fedtd_fast.settings import Count, Finite, NonNegative, Positive

# Unlabelled graphs -> the model's logits and hidden units for their nodes
Run = Callable[[ClientGraphs], tuple[Tensor, Tensor]]

MAX_TRUST, MAX_HOPS = 1000, 100
# Counted beside a node's neighbours, so that one or two neighbours weigh less than a crowd.
ABSTENTIONS = 2
SHARPNESS = 2
# With fewer features, a row's length is too much of what it says to be scaled away.
MIN_SCALED_WIDTH = 16
# A capped lead is still worth so many logits, so that a hub's own features keep a say.
LEAST_CAP = 2
# A vetoed class is put at least so far behind the best of the others, from where neighbours can still lift it.
VETO = 2


@dataclass(frozen=True)
class Certificate:
    """`possible` (nodes x classes) flags every label that a node could get if each node gained up to `edges` edges."""

    edges: int
    possible: Tensor

    @property
    def certified(self) -> Tensor:
        """The nodes whose label cannot change."""
        return self.possible.sum(1) == 1


@dataclass(frozen=True)
class Guard(ABC):
    name: ClassVar[str]

    @abstractmethod
    def predict(self, clients: ClientGraphs, run: Run) -> Tensor:
        """Logits for every node."""

    def certify(self, clients: ClientGraphs, run: Run) -> Certificate | None:
        """None if the guard proves nothing. Raises `premises.NoCertificate` if its proof fails for this model."""
        return None


@dataclass(frozen=True)
class EdgeFilter(Guard):
    """Cuts edges without asking the model, so it can apply in training too."""

    @abstractmethod
    def filtered(self, clients: ClientGraphs) -> ClientGraphs: ...

    def predict(self, clients: ClientGraphs, run: Run) -> Tensor:
        return run(self.filtered(clients))[0]


@dataclass(frozen=True)
class WithoutEdges(EdgeFilter):
    name = "no-edges"

    def filtered(self, clients: ClientGraphs) -> ClientGraphs:
        return alone(clients, 0)


@dataclass(frozen=True)
class SimilarEnds(EdgeFilter):
    """Keeps the edges whose ends' features have a cosine of at least `threshold`."""

    name = "prune"

    threshold: Annotated[float, Field(ge=-1, le=1)] = 0.1

    def filtered(self, clients: ClientGraphs) -> ClientGraphs:
        return _pruned(clients, self.threshold)


@dataclass(frozen=True)
class NeighbourVotes(Guard):
    """The model sees each node alone, and neighbours only vote.

    A node's scores are its own logits / `temperature` − `surplus`, plus `trust` x its neighbours' votes / (their
    number + 2), where a vote is a probability for each class. So no set of neighbours, whatever their features, moves
    one class past another by `trust`. The voting is repeated `hops` times, each time with the last scores. `log_prior`,
    if not empty, is added after the last hop: in the votes it would count once for every neighbour.

    Two limits hold whatever the model says. A class is vetoed where the `jury` finds it short by more than its
    `tolerance`. And unless `own_votes` is 0, a node's own scores lead by no more than so many neighbours' votes.
    """

    name = "votes"

    trust: Annotated[float, Field(ge=0, le=MAX_TRUST)]
    hops: Annotated[int, Field(ge=1, le=MAX_HOPS)]
    length: Annotated[float, Field(ge=0, le=MAX_LENGTH)]
    log_prior: tuple[Finite, ...] = ()
    temperature: Annotated[Finite, Field(ge=1)] = 1.0
    surplus: tuple[Finite, ...] = ()
    certify_edges: Count = 1
    own_votes: NonNegative = 0.0
    jury: str = field(default="", repr=False)
    tolerance: tuple[NonNegative | None, ...] = ()

    def alone(self, clients: ClientGraphs) -> ClientGraphs:
        return alone(clients, self.length)

    def predict(self, clients: ClientGraphs, run: Run) -> Tensor:
        graph = clients.graph
        scores = own = self._capped(self._own(clients, run(self.alone(clients))[0])[0], graph.degrees())
        share = self.trust / (graph.degrees()[:, None] + ABSTENTIONS)
        for _ in range(self.hops):
            # A node whose logits overflowed casts no vote.
            votes = (SHARPNESS * scores).softmax(1).nan_to_num(0)
            totals = embedding_bag(graph.neighbors, votes, graph.offsets, mode="sum", include_last_offset=True)
            scores = own + share * totals
        return scores + own.new_tensor(self.log_prior or 0)

    def certify(self, clients: ClientGraphs, run: Run) -> Certificate | None:
        if type(self).predict is not NeighbourVotes.predict:
            return None
        logits = premises.independent_logits(clients, lambda graphs: run(self.alone(graphs))[0], self.certify_edges)
        own, is_close = self._own(clients, logits)
        own, degrees = own.masked_fill(is_close[:, None], torch.nan), clients.graph.degrees()
        low, high = certificate.score_bounds(
            clients.graph,
            (self._capped(own, degrees), self._capped(own, degrees + float(self.certify_edges))),
            trust=self.trust,
            hops=self.hops,
            edges=self.certify_edges,
            abstentions=ABSTENTIONS,
            sharpness=SHARPNESS,
        )
        prior = low.new_tensor(self.log_prior or 0)
        # Written so that NaN rules nothing out.
        return Certificate(self.certify_edges, ~(high + prior < (low + prior).amax(1, keepdim=True)))

    def _own(self, clients: ClientGraphs, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each node's own scores, and whether rounding could change a veto on it."""
        jurors = jury.unpacked(self.jury) if self.jury else None
        known = [len(by_class) for by_class in (self.log_prior, self.surplus) if by_class]
        for count in known + ([] if jurors is None else [jurors.shape[1], len(self.tolerance)]):
            if count != logits.shape[1]:
                raise InputError(f"the guard knows {count} classes, but the model has {logits.shape[1]}.")
        own = logits / self.temperature - logits.new_tensor(self.surplus or 0)
        if jurors is None:
            return own, own.new_zeros(len(own), dtype=torch.bool)
        shortfalls = _shortfalls(clients, self.jury)
        excess = shortfalls - own.new_tensor([math.inf if value is None else value for value in self.tolerance])
        vetoed = excess > 0
        lowered = own.minimum(self._best(own.masked_fill(vetoed, -torch.inf)) - VETO)
        if own.requires_grad:
            # The same values with a slope, or a veto would hide from an adaptive attacker how to lift it.
            slope = own - shortfalls
            lowered = lowered.detach() + (slope - slope.detach())
        is_close = excess.abs() < certificate.ROUNDING * shortfalls.abs().amax(1, keepdim=True)
        return own.where(~vetoed, lowered), is_close.any(1)

    def _capped(self, own: Tensor, degrees: Tensor) -> Tensor:
        """More neighbours never lower any of these. Where votes could not outweigh the cap, there is none."""
        if not self.own_votes or self.trust <= LEAST_CAP:
            return own
        cap = (self.own_votes * self.trust / (degrees[:, None] + ABSTENTIONS)).clamp(min=LEAST_CAP)
        capped = own.maximum(self._best(own) - cap)
        return capped.detach() + (own - own.detach()) if own.requires_grad else capped

    def _best(self, own: Tensor) -> Tensor:
        """For each class, the most that it can score without passing the leader, before the prior or after it."""
        prior = own.new_tensor(self.log_prior or 0)
        return own.amax(1, keepdim=True).minimum((own + prior).amax(1, keepdim=True) - prior)


@dataclass(frozen=True)
class PrototypeVotes(Guard):
    """The `voters` prototypes nearest to a node's hidden units, by cosine, vote for their `labels`.

    The logits are the logarithms of the classes' shares of the vote. `prototypes` are rows of length 1.
    """

    name = "prototypes"

    prototypes: Annotated[tuple[tuple[Finite, ...], ...], Field(min_length=1)]
    labels: tuple[Annotated[int, Field(ge=0)], ...]
    voters: Count
    temperature: Positive

    @threads.limited_to(1)
    def predict(self, clients: ClientGraphs, run: Run) -> Tensor:
        logits, hidden = run(clients)
        widths, count = set(map(len, self.prototypes)), len(self.prototypes)
        if widths != {hidden.shape[1]} or len(self.labels) != count or max(self.labels) >= logits.shape[1]:
            raise InputError(
                f"the guard's prototypes do not fit a model of {hidden.shape[1]} hidden units and "
                f"{logits.shape[1]} classes."
            )
        prototypes, labels = hidden.new_tensor(self.prototypes), torch.tensor(self.labels, device=hidden.device)
        votes = torch.zeros_like(logits)
        for block in memory.blocks(len(hidden), 16 * count):
            nearest = (normalize(hidden[block], dim=1) @ prototypes.T).topk(min(self.voters, count))
            votes[block].scatter_add_(1, labels[nearest.indices], (nearest.values / self.temperature).softmax(1))
        return votes.clamp(min=torch.finfo().tiny).log()


@derived
def alone(clients: ClientGraphs, length: float) -> ClientGraphs:
    """With no edges, and rows of features scaled to `length`, unless that is 0."""
    features = clients.features.with_length(length if clients.features.width >= MIN_SCALED_WIDTH else 0)
    return replace(clients, features=features).with_edges(clients.ptr.new_empty(2, 0))


@derived
def _pruned(clients: ClientGraphs, threshold: float) -> ClientGraphs:
    edges = clients.graph.edge_index()
    edges = edges[:, edges[0] < edges[1]]
    return clients.with_edges(edges[:, clients.features.cosines(*edges) >= threshold])


@derived
def _shortfalls(clients: ClientGraphs, jurors: str) -> Tensor:
    return jury.shortfalls(jury.unpacked(jurors), clients.features)


GUARDS: dict[str, type[Guard]] = {
    guard.name: guard for guard in (WithoutEdges, SimilarEnds, NeighbourVotes, PrototypeVotes)
}


def describe(guard: Guard) -> dict[str, Any]:
    """The guard as JSON values."""
    return {"name": guard.name} | settings.values_of(guard)


def restore(description: Mapping[str, Any]) -> Guard:
    name = str(description.get("name"))
    if name not in GUARDS:
        raise unknown_name("guard", name, GUARDS)
    return settings.build(GUARDS[name], {key: value for key, value in description.items() if key != "name"}, "guard")
