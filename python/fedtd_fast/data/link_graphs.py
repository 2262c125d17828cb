"""A federation that predicts links. The nodes have no labels: what is learned and scored is pairs of them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs, GraphFederation
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.pairs import NonEdges, edge_counts, pairs_of, pattern_of
from fedtd_fast.ops.sparse import Pattern

CLASS_NAMES = ("no link", "link")
LINK = 1


@dataclass(frozen=True, eq=False)
class LinkGraphs(ClientGraphs):
    """Messages pass along `graph`, and the edges of `links` are trained on as links.

    Non-links are drawn from the pairs that are not in `barred`, which holds every edge and every held-out pair. Were
    the held-out edges barred and the held-out non-links not, training would tell the two apart.
    """

    links: Graphs = field(kw_only=True)
    barred: Graphs = field(kw_only=True)

    @cached_property
    def positives(self) -> Pattern:
        return pattern_of(pairs_of(self.links), self.graph.num_nodes)

    @cached_property
    def negatives(self) -> NonEdges:
        """One for each link."""
        return NonEdges(self.barred, edge_counts(self.links))

    def select(self, clients: Tensor) -> "LinkGraphs":
        chosen = super().select(clients)
        return _with_pairs(chosen, *(_selected(self, pairs, clients) for pairs in (self.links, self.barred)))

    def subgraph(self, nodes: Tensor) -> "LinkGraphs":
        bare = (ClientGraphs(pairs, self.features, self.labels, self.roles) for pairs in (self.links, self.barred))
        return _with_pairs(super().subgraph(nodes), *(pairs.subgraph(nodes).graph for pairs in bare))

    def attach(self, clients: Tensor, features: Features, edge_index: Tensor) -> "LinkGraphs":
        """The new edges carry messages, and are not trained on."""
        grown = super().attach(clients, features, edge_index)
        places = places_among(self, grown)
        links, barred = (places[pairs_of(pairs)] for pairs in (self.links, self.barred))
        return _with_pairs(grown, _over(grown, links), _over(grown, barred, pairs_of(grown.graph)))

    def with_links(self, pairs: Tensor) -> Self:
        """With these pairs (2 x n) trained on as links too. They carry no messages."""
        links, barred = (_over(self, pairs_of(own), pairs) for own in (self.links, self.barred))
        return replace(self, links=links, barred=barred)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Pairs to score, as the edges of two graphs over the nodes of `clients`, whose own edges carry the messages."""

    clients: ClientGraphs
    links: Graphs
    non_links: Graphs

    def select(self, clients: Tensor) -> "HeldOut":
        pairs = (_selected(self.clients, own, clients) for own in (self.links, self.non_links))
        return HeldOut(self.clients.select(clients), *pairs)

    def to(self, device: torch.device) -> "HeldOut":
        return HeldOut(self.clients.to(device), self.links.to(device), self.non_links.to(device))


@dataclass(frozen=True, eq=False)
class LinkFederation(GraphFederation):
    """`clients` holds only what is trained on. Messages pass along the validation edges too when `test` is scored."""

    kind: ClassVar[Kind] = "links"

    clients: LinkGraphs
    validation: HeldOut = field(kw_only=True)
    test: HeldOut = field(kw_only=True)


def places_among(clients: ClientGraphs, grown: ClientGraphs) -> Tensor:
    """Each node's number once new ones have been attached after each client's own."""
    return torch.arange(clients.graph.num_nodes, device=clients.device) + (grown.ptr - clients.ptr)[clients.owners()]


def _with_pairs(clients: ClientGraphs, links: Graphs, barred: Graphs) -> LinkGraphs:
    return LinkGraphs(clients.graph, clients.features, clients.labels, clients.roles, links=links, barred=barred)


def _over(clients: ClientGraphs, *pairs: Tensor) -> Graphs:
    return Graphs.from_edge_index(torch.cat(pairs, 1), clients.graph.num_nodes, clients.ptr)


def _selected(clients: ClientGraphs, pairs: Graphs, chosen: Tensor) -> Graphs:
    nodes, ptr = ragged.gather(clients.ptr, chosen)
    return Graphs.unchecked(*replace(clients, graph=pairs)._edges_of_runs(nodes), ptr.int())
