"""A model's passes over a group of clients."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.segments import Segments

NOT_KEPT = "step.previous needs `keeps_previous_model = True` in the class"
Frozen = Literal["received", "previous"]


class Pass(NamedTuple):
    """A model's outputs, with a row per node or sample. The hidden units are what its last layer takes in."""

    logits: Tensor
    hidden: Tensor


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
        """Per node, ‖∂Σscores/∂x‖², where a change in x reaches all of this step's passes. It has a gradient.

        `columns` (K x features) flags the features to count. Only a term that `needs_slopes` may ask.
        """
