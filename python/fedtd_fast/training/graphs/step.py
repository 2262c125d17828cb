"""A step of local training on graphs, which a loss may run further passes from."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.ops import ragged
from fedtd_fast.ops.adjacency import Adjacency, WeightedAdjacency
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.passes import Frozen, Group, Pass, Passes
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.softmax import undiverted
from fedtd_fast.training.step import Step

# How many of a loss's own edge lists stay checked and indexed from one step to the next.
EDGE_LISTS_KEPT = 8


def step_key(seed: int, round: int, number: int, place: int) -> int:
    """Of the draws in a step, or in an epoch's minibatch number `place`."""
    return seeds.key(seed, "local step", round, number, place)


@dataclass(eq=False)
class LocalRound:
    """What lasts through the steps of a group's round."""

    seed: int
    round: int
    group: Group
    frozen: dict[Frozen, Pass] = field(default_factory=dict)
    edge_lists: list[tuple[Tensor, Adjacency]] = field(default_factory=list)

    def key(self, number: int, place: int) -> int:
        return step_key(self.seed, self.round, number, place)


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
