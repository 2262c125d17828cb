"""A step of local training on graphs, which a loss may run further passes from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.ops import ragged
from fedtd_fast.ops.adjacency import Adjacency, WeightedAdjacency
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.softmax import undiverted
from fedtd_fast.ops.step import Pass, Step

# How many of a loss's own edge lists stay checked and indexed from one step to the next.
EDGE_LISTS_KEPT = 8

Frozen = Literal["received", "previous"]


@dataclass(frozen=True, eq=False)
class Group:
    """Clients that train together, with their `numbers`. Client k has `rows` segment k of `labels` (int64) and `train`.

    A row is a node, or with `member_ptr` a whole graph. `derived` keeps what others have worked out from all this.
    """

    numbers: Tensor
    graph: Graphs
    features: Features
    member_ptr: Tensor | None
    rows: Segments
    labels: Tensor
    train: Tensor
    derived: dict[object, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def nodes(self) -> Segments:
        """By client."""
        return self.rows if self.member_ptr is None else Segments(self.graph.ptr)

    @cached_property
    def members(self) -> Segments | None:
        """The nodes by whole graph."""
        return None if self.member_ptr is None else Segments(self.member_ptr)

    @cached_property
    def edges(self) -> Adjacency:
        return Adjacency(self.graph.edge_index(), self.graph.num_nodes)

    @cached_property
    def train_rows(self) -> Tensor:
        return self.train.nonzero().flatten()

    def check_edges(self, edge_index: Tensor) -> None:
        if edge_index.dim() != 2 or len(edge_index) != 2 or edge_index.dtype != torch.long:
            raise ValueError(f"edge_index must be 2 x E and int64, not {tuple(edge_index.shape)}, {edge_index.dtype}")
        if edge_index.numel() and not 0 <= edge_index.min() <= edge_index.max() < self.nodes.rows:
            raise ValueError(f"edge_index names a node outside 0 to {self.nodes.rows - 1}")
        owner = (self.nodes if self.members is None else self.members).owner
        source, target = edge_index
        if not torch.equal(owner.index_select(0, source), owner.index_select(0, target)):
            raise ValueError(f"an edge joins two {'clients' if self.members is None else 'graphs'}")
        if (source == target).any():
            raise ValueError("edge_index has a loop, but models add their own")


class Passes(Protocol):
    """The clients' models, as they stand at one step, on that step's group."""

    def run(self, edges: Adjacency, features: Features | None, order: Tensor | None, dropout: bool) -> Pass:
        """With `order`, on the feature columns in that order."""

    def run_frozen(self, which: Frozen) -> Pass: ...

    def squared_distance(self) -> Tensor: ...

    def squared_slopes(self, scores: Tensor, columns: Tensor | None) -> Tensor:
        """Per client, ‖∂Σscores/∂x‖², where a change in x reaches all of this step's passes. It has a gradient.

        `columns` (K x features) flags the features to count. Only a term that `needs_slopes` may ask.
        """


@dataclass(eq=False)
class LocalRound:
    """What lasts through the steps of a group's round."""

    seed: int
    round: int
    group: Group
    frozen: dict[Frozen, Pass] = field(default_factory=dict)
    edge_lists: list[tuple[Tensor, Adjacency]] = field(default_factory=list)

    def key(self, number: int, place: int) -> int:
        """Of the draws in a step, or in an epoch's minibatch number `place`."""
        return seeds.key(self.seed, "local step", self.round, number, place)


@dataclass(eq=False, kw_only=True)
class GraphStep(Step):
    """On whole graphs a row is a graph of the minibatch, `number` counts epochs, and a client may have no row.

    `members` then says which of `whole.group`'s graphs those are. `group` has the step's data, and `passes` its models.
    """

    whole: LocalRound
    group: Group
    members: Tensor | None
    passes: Passes
    key: int
    _draws: int = field(default=0, init=False)

    @classmethod
    def begin(
        cls, whole: LocalRound, group: Group, members: Tensor | None, passes: Passes, number: int, key: int
    ) -> "GraphStep":
        """Makes the pass on the clients' own graphs."""
        logits, hidden = passes.run(group.edges, None, None, True)
        return cls(
            round=whole.round,
            number=number,
            clients=group.numbers,
            owner=group.rows.owner,
            labels=group.labels,
            train=group.train,
            logits=logits,
            hidden=hidden,
            whole=whole,
            group=group,
            members=members,
            passes=passes,
            key=key,
        )

    @property
    def graph(self) -> Graphs:
        return self.group.graph

    @property
    def features(self) -> Features:
        return self.group.features

    @property
    def edge_index(self) -> Tensor:
        """Every edge in both directions, among the nodes of all K clients."""
        return self.group.edges.edge_index

    @cached_property
    def received(self) -> Pass:
        return self._frozen("received")

    @cached_property
    def previous(self) -> Pass:
        return self._frozen("previous")

    @cached_property
    @undiverted
    def squared_distance(self) -> Tensor:
        return self.passes.squared_distance()

    @undiverted
    def run(
        self,
        edge_index: Tensor | None = None,
        features: Features | Tensor | None = None,
        edge_weight: Tensor | None = None,
        *,
        dropout: bool = True,
    ) -> Pass:
        """A further pass of the clients' models, on the same nodes with other edges or features.

        The built-in GCN and GIN have a gradient in `edge_weight`. Other models take the edges whose weight is not 0.
        """
        edges = self.group.edges if edge_index is None else self._adjacency(edge_index)
        if edge_weight is not None:
            if edge_weight.shape != edges.edge_index.shape[1:]:
                raise ValueError(f"edge_weight needs one value per edge, but has shape {tuple(edge_weight.shape)}")
            edges = WeightedAdjacency(edges, edge_weight.float())
        if isinstance(features, Tensor):
            features = Features.from_dense(features)
        own = self.features
        if features is not None and (features.num_nodes, features.width) != (own.num_nodes, own.width):
            raise ValueError(f"the features must be {own.num_nodes} x {own.width}")
        return self.passes.run(edges, features, None, dropout)

    @undiverted
    def mean_by_client(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        if where is None and values.dtype == torch.float32 and values.shape[:1] == self.owner.shape:
            return self.group.rows.mean(values)
        return super().mean_by_client(values, where)

    @undiverted
    def rand(self, *shape: int, counts: Tensor | None = None) -> Tensor:
        """Rows x `shape`, uniform in [0, 1). With `counts`, client k gets `counts[k]` rows in place of its own number.

        A client's draws depend on the seed, the step and the calls before this one, but not on the other clients.
        """
        self._draws += 1
        rows = self.group.rows if counts is None else Segments(ragged.ptr_of(counts.clamp(min=0)))
        return rows.draw(seeds.key(self.key, "local loss", self._draws), self.clients, shape)

    @undiverted
    def _frozen(self, which: Frozen) -> Pass:
        kept = self.whole.frozen if self.members is None else {}
        if which not in kept:
            with torch.no_grad():
                kept[which] = self.passes.run_frozen(which)
        return kept[which]

    def _adjacency(self, edge_index: Tensor) -> Adjacency:
        if edge_index is self.edge_index:
            return self.group.edges
        kept = self.whole.edge_lists if self.members is None else []
        for given, edges in kept:
            if given is edge_index and torch.equal(given, edges.edge_index):
                return edges
        self.group.check_edges(edge_index)
        kept[:] = [(edge_index, Adjacency(edge_index.clone(), self.graph.num_nodes)), *kept[: EDGE_LISTS_KEPT - 1]]
        return kept[0][1]
