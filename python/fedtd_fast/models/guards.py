"""Guards: what a defense does around a graph model when it predicts. A guard is a few numbers, saved with the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from fedtd_fast import settings
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import unknown_name

# Unlabelled graphs -> the model's logits and hidden units for their nodes
Run = Callable[[ClientGraphs], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Guard(ABC):
    name: ClassVar[str]

    @abstractmethod
    def predict(self, clients: ClientGraphs, run: Run) -> Tensor:
        """Logits for every node."""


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


GUARDS: dict[str, type[Guard]] = {guard.name: guard for guard in (WithoutEdges, SimilarEnds)}


def describe(guard: Guard) -> dict[str, Any]:
    """The guard as JSON values."""
    return {"name": guard.name} | settings.values_of(guard)


def restore(description: Mapping[str, Any]) -> Guard:
    name = str(description.get("name"))
    if name not in GUARDS:
        raise unknown_name("guard", name, GUARDS)
    return settings.build(GUARDS[name], {key: value for key, value in description.items() if key != "name"}, "guard")
