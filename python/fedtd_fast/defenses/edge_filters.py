"""FedAvg on graphs with edges cut, in training and in prediction: the plain answers to an attached trigger."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.fedavg import FedAvg
from fedtd_fast.models.guards import EdgeFilter, SimilarEnds, WithoutEdges


@dataclass
class _Filtering(FedAvg):
    kinds = ("graph", "whole-graph", "links")

    @abstractmethod
    def guard(self) -> EdgeFilter: ...

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        return self.guard().filtered(clients)


@dataclass
class NoEdges(_Filtering):
    """Ignores the graph, so the model is a perceptron on each node's own features."""

    def guard(self) -> EdgeFilter:
        return WithoutEdges()


@dataclass
class Prune(_Filtering):
    """Cuts edges between dissimilar nodes, as in UGBA's paper (Dai, Lin, Zhang and Wang, WWW 2023)."""

    threshold: Annotated[float, Field(ge=-1, le=1)] = 0.1
    """An edge is cut when its ends' features have a lower cosine."""

    def guard(self) -> EdgeFilter:
        return SimilarEnds(self.threshold)
