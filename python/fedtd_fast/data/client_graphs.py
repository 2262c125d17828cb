"""A graph federation as one value: every client's nodes lie end to end in flat arrays."""

from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fedtd_fast.config import Kind
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

UNLABELLED = -1


class Role(IntEnum):
    """What a label is used for. The two test roles are bits, so that one node can have both.

    `TEST_ELSEWHERE` marks an unlabelled copy of another client's test node, which training must not see either.
    """

    UNUSED = 0
    TRAIN = 1
    VALIDATION = 2
    CLEAN_TEST = 4
    ATTACK_TEST = 8
    TEST_ELSEWHERE = 16


@dataclass(frozen=True, eq=False)
class ClientGraphs:
    """`labels` (int32, `UNLABELLED` where unknown) and `roles` (uint8) hold one value per row, as a model's outputs do.

    A row is a node here, and a member graph in the subclass `WholeGraphs`, which alone has a `member_ptr`.
    """

    graph: Graphs
    features: Features
    labels: Tensor
    roles: Tensor
    member_ptr: Tensor | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        counts = (self.graph.num_nodes, self.features.num_nodes, len(self.labels), len(self.roles))
        if len(set(counts)) > 1:
            raise InputError("the graph has {} nodes, but {} rows of features, {} labels and {} roles.".format(*counts))

    def __len__(self) -> int:
        return self.graph.num_graphs

    @property
    def ptr(self) -> Tensor:
        """Client k owns the rows `ptr[k]` to `ptr[k + 1] - 1`."""
        return self.graph.ptr

    def owners(self) -> Tensor:
        """The client (int64) of each row."""
        return ragged.owners(self.ptr)

    def batch(self) -> Tensor | None:
        """Each node's member graph (int64), for a model that pools them."""
        return None if self.member_ptr is None else ragged.owners(self.member_ptr)

    @property
    def device(self) -> torch.device:
        return self.labels.device

    def has_role(self, roles: int) -> Tensor:
        """Which nodes have any of the roles, as in `has_role(Role.TRAIN | Role.VALIDATION)`."""
        return (self.roles & int(roles)) != 0

    def select(self, clients: Tensor) -> "ClientGraphs":
        """The chosen clients, in that order."""
        nodes, ptr = ragged.gather(self.ptr, clients)
        graph = Graphs(*self._edges_of_runs(nodes), ptr.int())
        return ClientGraphs(graph, self.features.take(nodes), self.labels[nodes], self.roles[nodes])

    def _edges_of_runs(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets and neighbours of `nodes`, which consist of runs that no edge leaves."""
        edges, offsets = ragged.gather(self.graph.offsets, nodes)
        moved_by = torch.arange(len(nodes), device=self.device) - nodes
        return offsets.int(), (self.graph.neighbors[edges] + moved_by[ragged.owners(offsets)]).int()

    def subgraph(self, nodes: Tensor) -> "ClientGraphs":
        """One client that holds the distinct `nodes` and the edges among them."""
        position = nodes.new_full((self.graph.num_nodes,), -1)
        position[nodes] = torch.arange(len(nodes), device=self.device)
        edges = position[self.graph.edge_index()]
        graph = Graphs.from_edge_index(edges[:, (edges >= 0).all(0)], len(nodes))
        return ClientGraphs(graph, self.features.take(nodes), self.labels[nodes], self.roles[nodes])

    def with_edges(self, edge_index: Tensor) -> Self:
        return replace(self, graph=Graphs.from_edge_index(edge_index, self.graph.num_nodes, self.graph.ptr))

    def without_test(self, *, keep_nodes: bool = False) -> "ClientGraphs":
        """What clients train on. With `keep_nodes`, test nodes stay, with their features but no label, role or edge."""
        test = self.has_role(Role.CLEAN_TEST | Role.ATTACK_TEST | Role.TEST_ELSEWHERE)
        edges = self.graph.edge_index()
        edges = edges[:, ~test[edges].any(0)]
        if keep_nodes:
            labels, roles = self.labels.masked_fill(test, UNLABELLED), self.roles.masked_fill(test, 0)
            return replace(self, labels=labels, roles=roles).with_edges(edges)
        kept, places = (~test).nonzero().flatten(), ragged.ptr_of(~test)
        # Nodes keep their order, so the edges are still sorted.
        offsets = ragged.ptr_of(places[edges[0]].bincount(minlength=len(kept)))
        graph = Graphs.unchecked(offsets.int(), places[edges[1]].int(), places[self.ptr].int())
        return ClientGraphs(graph, self.features.take(kept), self.labels[kept], self.roles[kept])

    def relabelled(self, nodes: Tensor, label: int) -> Self:
        """With `nodes` made training nodes of class `label`."""
        labels, roles = self.labels.index_fill(0, nodes, label), self.roles.index_fill(0, nodes, Role.TRAIN)
        return replace(self, labels=labels, roles=roles)

    def attach(self, clients: Tensor, features: Features, edge_index: Tensor) -> "ClientGraphs":
        """Adds unlabelled nodes after each client's own: node i goes to `clients[i]` and has row i of `features`.

        In `edge_index`, an existing node has its present number and new node i has `graph.num_nodes + i`.
        """
        owner = torch.cat([self.graph.graph_of_node(), clients])
        order = owner.argsort(stable=True)
        position = order.argsort()
        ptr = ragged.ptr_of(owner.bincount(minlength=len(self)))
        edges = position[torch.cat([self.graph.edge_index(), edge_index], 1)]
        return ClientGraphs(
            Graphs.from_edge_index(edges, len(owner), ptr),
            self.features.followed_by(features).take(order),
            torch.cat([self.labels, self.labels.new_full((len(clients),), UNLABELLED)])[order],
            torch.cat([self.roles, self.roles.new_zeros(len(clients))])[order],
        )

    def to(self, device: torch.device) -> Self:
        if device == self.device:
            return self
        parts = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return replace(self, **{name: part.to(device) for name, part in parts.items() if part is not None})


@dataclass(frozen=True, eq=False)
class GraphFederation:
    """A dataset dealt to clients. `clients` still has its test labels and edges, so only the scorer may see it.

    `settings` holds every `data.*` and `partition.*` setting as resolved, `notes` what a reader of the result must know
    (synthetic data, a subset), and `fingerprint` identifies the dataset as read. There is a name for every class;
    features and clients have names only where the data give them. `edges_kept` is the percentage of a partitioned
    graph's edges that some client holds.
    """

    kind: ClassVar[Kind] = "graph"

    clients: ClientGraphs
    classes: int
    average_over_clients: bool = False
    fingerprint: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    client_names: tuple[str, ...] = ()
    edges_kept: float | None = None
