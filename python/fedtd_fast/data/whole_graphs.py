"""A federation that classifies whole graphs, such as molecules: each client is the disjoint union of its members."""

import functools
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs, GraphFederation, Role
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs


@dataclass(frozen=True, eq=False)
class WholeGraphs(ClientGraphs):
    """Member graph g has the nodes `member_ptr[g]` to `member_ptr[g + 1] - 1` (int32), at least one.

    `labels`, `roles` and `ptr` count members. `graph` and `features` count nodes, and `graph.ptr` is by client.
    """

    member_ptr: Tensor = field(kw_only=True)

    def __post_init__(self) -> None:
        counts = (len(self.member_ptr) - 1, len(self.labels), len(self.roles))
        if len(set(counts)) > 1:
            raise InputError("there are {} graphs, but {} labels and {} roles.".format(*counts))
        nodes, starts = self.graph.num_nodes, self.member_ptr
        if self.features.num_nodes != nodes:
            raise InputError(f"the graphs have {nodes} nodes, but {self.features.num_nodes} rows of features.")
        if starts.dtype != torch.int32 or starts[0] != 0 or starts[-1] != nodes or (starts.diff() <= 0).any():
            raise InputError(f"member_ptr must be int32 and rise from 0 to {nodes}, with a node in every graph.")
        if not torch.equal(starts[self.ptr], self.graph.ptr):
            raise InputError("a graph's nodes lie on two clients.")
        member = self.batch()
        if not torch.equal(member.repeat_interleave(self.graph.degrees()), member[self.graph.neighbors]):
            raise InputError("an edge joins two graphs.")

    @functools.cached_property
    def ptr(self) -> Tensor:
        return torch.searchsorted(self.member_ptr, self.graph.ptr, out_int32=True)

    def batch(self) -> Tensor:
        return ragged.owners(self.member_ptr)

    def sizes(self) -> Tensor:
        """Each member's number of nodes."""
        return self.member_ptr.diff()

    def members(self) -> Graphs:
        """The same nodes and edges, with each member as a graph of its own."""
        return Graphs.unchecked(self.graph.offsets, self.graph.neighbors, self.member_ptr)

    def regrouped(self, members: Tensor, ptr: Tensor) -> "WholeGraphs":
        """Client k gets `members[ptr[k]:ptr[k + 1]]`, repeats allowed."""
        nodes, member_ptr = ragged.gather(self.member_ptr, members)
        graph = Graphs.unchecked(*self._edges_of_runs(nodes), member_ptr[ptr].int())
        labels, roles = self.labels[members], self.roles[members]
        return WholeGraphs(graph, self.features.take(nodes), labels, roles, member_ptr=member_ptr.int())

    def select(self, clients: Tensor) -> "WholeGraphs":
        return self.regrouped(*ragged.gather(self.ptr, clients))

    def subgraph(self, members: Tensor) -> "WholeGraphs":
        """One client that holds these members."""
        return self.regrouped(members, members.new_tensor([0, len(members)]))

    def without_test(self, *, keep_nodes: bool = False) -> "WholeGraphs":
        """What clients train on: their training and validation graphs."""
        kept = self.has_role(Role.TRAIN | Role.VALIDATION)
        return self.regrouped(kept.nonzero().flatten(), ragged.ptr_of(kept)[self.ptr])

    def attach(self, clients: Tensor, features: Features, edge_index: Tensor) -> "WholeGraphs":
        raise InputError("a node cannot be attached to a client of whole graphs: rewire a member's own nodes instead.")


@dataclass(frozen=True, eq=False)
class WholeGraphFederation(GraphFederation):
    kind: ClassVar[Kind] = "whole-graph"

    clients: WholeGraphs
