"""Guards: what a defense does around a graph model when it predicts. A guard is a few numbers, saved with the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedtd_fast import settings
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.models import certificate
from fedtd_fast.ops.features import MAX_LENGTH
from fedtd_fast.settings import Count, Finite

# Unlabelled graphs -> the model's logits and hidden units for their nodes
Run = Callable[[ClientGraphs], tuple[Tensor, Tensor]]

MAX_TRUST, MAX_HOPS = 1000, 100
# Counted beside a node's neighbours, so that one or two neighbours weigh less than a crowd.
ABSTENTIONS = 2
SHARPNESS = 2
# With fewer features, a row's length is too much of what it says to be scaled away.
MIN_SCALED_WIDTH = 16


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
        """None if the guard proves nothing."""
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
        return clients.with_edges(clients.ptr.new_empty(2, 0))


@dataclass(frozen=True)
class SimilarEnds(EdgeFilter):
    """Keeps the edges whose ends' features have a cosine of at least `threshold`."""

    name = "prune"

    threshold: Annotated[float, Field(ge=-1, le=1)] = 0.1

    def filtered(self, clients: ClientGraphs) -> ClientGraphs:
        edges = clients.graph.edge_index()
        edges = edges[:, edges[0] < edges[1]]
        return clients.with_edges(edges[:, clients.features.cosines(*edges) >= self.threshold])


@dataclass(frozen=True)
class NeighbourVotes(Guard):
    """The model sees each node alone, and neighbours only vote.

    A node's scores are its own logits / `temperature` − `surplus`, plus `trust` x its neighbours' votes / (their
    number + 2), where a vote is a probability for each class. So no set of neighbours, whatever their features, moves
    one class past another by `trust`. The voting is repeated `hops` times, each time with the last scores. `log_prior`,
    if not empty, is added after the last hop: in the votes it would count once for every neighbour.
    """

    name = "votes"

    trust: Annotated[float, Field(ge=0, le=MAX_TRUST)]
    hops: Annotated[int, Field(ge=1, le=MAX_HOPS)]
    length: Annotated[float, Field(ge=0, le=MAX_LENGTH)]
    log_prior: tuple[Finite, ...] = ()
    temperature: Annotated[Finite, Field(ge=1)] = 1.0
    surplus: tuple[Finite, ...] = ()
    certify_edges: Count = 1

    def alone(self, clients: ClientGraphs) -> ClientGraphs:
        """What the model sees: no edges, and rows of features scaled to `length`, unless that is 0."""
        if self.length and clients.features.width >= MIN_SCALED_WIDTH:
            clients = replace(clients, features=clients.features.with_length(self.length))
        return WithoutEdges().filtered(clients)

    def predict(self, clients: ClientGraphs, run: Run) -> Tensor:
        graph = clients.graph
        scores = own = self._own(clients, run)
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
        low, high = certificate.score_bounds(
            clients.graph,
            self._own(clients, run),
            trust=self.trust,
            hops=self.hops,
            edges=self.certify_edges,
            abstentions=ABSTENTIONS,
            sharpness=SHARPNESS,
        )
        prior = low.new_tensor(self.log_prior or 0)
        # Written so that NaN rules nothing out.
        return Certificate(self.certify_edges, ~(high + prior < (low + prior).amax(1, keepdim=True)))

    def _own(self, clients: ClientGraphs, run: Run) -> Tensor:
        logits = run(self.alone(clients))[0]
        for by_class in (self.log_prior, self.surplus):
            if len(by_class) not in (0, logits.shape[1]):
                raise InputError(f"the guard knows {len(by_class)} classes, but the model has {logits.shape[1]}.")
        return logits / self.temperature - logits.new_tensor(self.surplus or 0)


GUARDS: dict[str, type[Guard]] = {guard.name: guard for guard in (WithoutEdges, SimilarEnds, NeighbourVotes)}


def describe(guard: Guard) -> dict[str, Any]:
    """The guard as JSON values."""
    return {"name": guard.name} | settings.values_of(guard)


def restore(description: Mapping[str, Any]) -> Guard:
    name = str(description.get("name"))
    if name not in GUARDS:
        raise unknown_name("guard", name, GUARDS)
    return settings.build(GUARDS[name], {key: value for key, value in description.items() if key != "name"}, "guard")
