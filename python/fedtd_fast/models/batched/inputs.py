"""A group's sparse features, times first-layer weights of which each client holds only the rows that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast.ops import ragged, random
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.passes import Group
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.sparse import Pattern, Sparse


class AllRowsNeeded(BaseException):
    """Asks the trainer to begin again with every row held. Not an `Exception`, since it passes through users' code."""


class HeldRows:
    """Which features' rows of weights each client of a group holds: all, or those that its sparse entries touch.

    `keys` has client x width + feature for each row, ascending. The group's clients x width must be below 2³¹.
    """

    def __init__(self, group: Group, complete: bool) -> None:
        self.group, self.complete, self.width = group, complete, group.features.width
        device = group.graph.device
        bounds = torch.arange(len(group.nodes) + 1, device=device) * self.width
        if complete:
            self.rows, self.keys = Segments(bounds), torch.arange(len(group.nodes) * self.width, device=device)
            return
        entries = entry_keys(group.features, group.graph.ptr)
        packed = ragged.sort_keys((entries << 32).bitwise_or_(torch.arange(len(entries), device=device)))
        self.keys, slots = (packed >> 32).unique_consecutive(return_inverse=True)
        self.rows = Segments(torch.searchsorted(self.keys, bounds))
        self._slots = torch.empty_like(slots).scatter_(0, packed & 2**32 - 1, slots).int()

    @cached_property
    def features(self) -> Tensor:
        """Each row's feature (int32)."""
        return (self.keys % self.width).int()

    def require_all(self) -> None:
        if not self.complete:
            raise AllRowsNeeded

    def matrix(self, features: Features) -> Sparse:
        """The sparse entries of these features of the group's nodes, with a column for each row held."""
        own = self.group.features
        if features is own:
            return self._own_matrix
        if features.offsets is own.offsets and features.columns is own.columns:
            return Sparse(self._own_matrix.pattern, features.values)
        self.require_all()
        slots = entry_keys(features, self.group.graph.ptr)
        return Sparse(Pattern(features.offsets, slots, self.rows.rows), features.values)

    @cached_property
    def _own_matrix(self) -> Sparse:
        own = self.group.features
        slots = entry_keys(own, self.group.graph.ptr) if self.complete else self._slots
        return Sparse(Pattern(own.offsets, slots, self.rows.rows), own.values)


def entry_keys(features: Features, ptr: Tensor) -> Tensor:
    """Client x width + feature for each sparse entry. `ptr` has the clients' node offsets."""
    return ragged.owners(features.offsets[ptr]).mul_(features.width).add_(features.columns)


class Dropout:
    """One step's. Each call draws afresh, and a client's draws do not depend on the others."""

    def __init__(self, key: int, numbers: Tensor) -> None:
        self._key, self._numbers, self._calls = key, numbers, 0

    def factors(self, rate: float, rows: Segments, shape: tuple[int, ...] = ()) -> Tensor:
        return rows.draw(self.next_key(), self._numbers, shape, rate)

    def next_key(self) -> int:
        self._calls += 1
        return random.derive(self._key, self._calls)

    def __call__(self, values: Tensor, rate: float, rows: Segments) -> Tensor:
        return values * self.factors(rate, rows, values.shape[1:]) if rate else values


class Slopes:
    """Notes how a step's passes use the features, so that slopes along them need no dense nodes x features matrix.

    Where the features enter only as P = X·W, the slope is G·Wᵀ with G = ∂/∂P, and its square is G·(WᵀW)·Gᵀ.
    """

    def __init__(self, held: HeldRows) -> None:
        self._held = held
        self.products: dict[Tensor, Tensor] = {}  # each P with its W

    @cached_property
    def shift(self) -> Tensor:
        """Zeros to add to the features, for a model that takes them dense."""
        group = self._held.group
        return torch.zeros(group.nodes.rows, self._held.width, device=group.graph.device, requires_grad=True)

    def squared(self, scores: Tensor, columns: Tensor | None) -> Tensor:
        held, nodes = self._held, self._held.group.nodes
        if not self.products:
            (slopes,) = torch.autograd.grad(scores.sum(), self.shift, create_graph=True)
            return (slopes if columns is None else slopes * columns[nodes.owner]).square().sum(1)
        gradients = torch.autograd.grad(scores.sum(), list(self.products), create_graph=True, allow_unused=True)
        by_weights: dict[Tensor, Tensor] = {}
        for weights, gradient in zip(self.products.values(), gradients, strict=True):
            if gradient is not None:
                by_weights[weights] = by_weights[weights] + gradient if weights in by_weights else gradient
        weights, gradient = torch.cat(list(by_weights), 1), torch.cat(list(by_weights.values()), 1)
        if columns is not None:
            weights = weights * columns.flatten()[held.keys, None]
        return (nodes.matmul(gradient, held.rows.outer(weights, weights)) * gradient).sum(1)


@dataclass(frozen=True, eq=False)
class Inputs:
    """The features of one or more passes, with their columns in `order`, and then put through `mix` along the nodes.

    `projected` may have a product of the group's own sparse features ready, given the weights.
    """

    held: HeldRows
    features: Features
    slopes: Slopes | None = None
    order: Tensor | None = None
    mix: Callable[[Tensor], Tensor] | None = None
    projected: Callable[[Tensor], Tensor | None] | None = None
    _products: dict[Tensor, Tensor] = field(default_factory=dict, init=False)

    def times(self, weights: Tensor) -> Tensor:
        """`weights` has the rows held. Passes on the same inputs share the result, so it must not be written to."""
        if weights not in self._products:
            self._products[weights] = self._times(weights)
        return self.mix(self._products[weights]) if self.mix else self._products[weights]

    def dense(self) -> Tensor:
        x = self.features.to_dense()
        x = x if self.slopes is None else x + self.slopes.shift
        return x if self.order is None else x[:, self.order]

    def dropped(self, dropout: Dropout, rate: float) -> "Inputs":
        """Slopes are then taken after the dropout."""
        own, ptr = self.features, self.held.group.graph.ptr
        values, dense = (
            dropout(own.values, rate, Segments(own.offsets[ptr])),
            dropout(own.dense, rate, self._dense_rows),
        )
        return replace(self, features=replace(own, values=values, dense=dense))

    def mixed(self, mix: Callable[[Tensor], Tensor]) -> "Inputs":
        """`mix` must be linear and treat all columns alike, so that it can wait until after the product."""
        earlier = self.mix
        return replace(self, mix=(lambda values: mix(earlier(values))) if earlier else mix)

    @cached_property
    def _dense_rows(self) -> Segments:
        return Segments(torch.searchsorted(self.features.dense_nodes, self.held.group.graph.ptr))

    def _times(self, weights: Tensor) -> Tensor:
        features = self.features
        if self.order is not None:
            weights = self._by_client(weights).index_select(1, self.order.argsort()).flatten(0, 1)
        if not len(features.dense):
            product = self._sparse_times(weights)
        else:
            product = self._dense_rows.matmul(features.dense, self._by_client(weights))
            if len(product) < features.num_nodes:
                product = self._sparse_times(weights).index_add(0, features.dense_nodes, product)
        if self.slopes is not None and product.requires_grad:
            self.slopes.products[product] = weights
        return product

    def _sparse_times(self, weights: Tensor) -> Tensor:
        ready = self.projected(weights) if self.projected and self.features is self.held.group.features else None
        return self.held.matrix(self.features) @ weights if ready is None else ready

    def _by_client(self, weights: Tensor) -> Tensor:
        self.held.require_all()
        return weights.unflatten(0, (-1, self.held.width))
