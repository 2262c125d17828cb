"""The models of a group of clients, stacked, with their passes and their optimiser."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast.models.batched.inputs import Dropout, HeldRows, Inputs, Slopes
from fedtd_fast.models.batched.net import BatchedNet, Stacked
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.ops.objectives import Moments, Schedule
from fedtd_fast.ops.passes import NOT_KEPT, Frozen, Group, Pass
from fedtd_fast.ops.segment_descent import Projection, SegmentDescent
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.sparse import Sparse
from fedtd_fast.training.graphs.idle_rows import IdleRows
from fedtd_fast.training.graphs.local_training import Descend


class StackedModels:
    """The `Learners` of a group. `received` and `previous` are flat models: one for all clients, or one each.

    A loss finds `anchor`, if there is one, in place of the received models. `idle` stands for rows not held.
    """

    def __init__(
        self,
        net: BatchedNet,
        layout: Layout,
        by_feature: Mapping[str, bool],
        held: HeldRows,
        schedule: Schedule,
        received: Tensor,
        previous: Tensor | None = None,
        memory: Recycler | None = None,
        anchor: Tensor | None = None,
        idle: IdleRows | None = None,
    ) -> None:
        self.net, self.by_feature, self.held, self.layout, self._schedule = net, by_feature, held, layout, schedule
        self._flat: dict[Frozen, Tensor | None] = {"received": received, "previous": previous}
        self._starts, self._anchored = received, anchor is not None
        if anchor is not None:
            self._flat["received"] = anchor
        self._frozen: dict[Frozen, Stacked] = {}
        self._count, self._idle, self._steps = len(held.rows), None if held.complete else idle, 0
        sizes = {
            e.name: (e.stop - e.start) // held.width * held.rows.rows for e in layout.entries if e.name in by_feature
        }
        # The matrices by feature and their moments, which are nearly all of a group's memory.
        space = (memory or Recycler()).empty(3, sum(sizes.values()), device=received.device)
        self._space = dict(zip(sizes, space.split(list(sizes.values()), 1), strict=True)) if sizes else {}
        self.values = self.stack(received, into=self._space) | net.counters(self._count)
        self._trainable = {e.name: self.values[e.name].requires_grad_() for e in layout.entries if not e.is_statistic}
        self._distance: Tensor | None = None
        self._remembered: dict[str, Tensor] = {}
        self._products: dict[str, Tensor] = {}

    def stack(self, models: Tensor, into: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Copies of as many entries as the flat models have."""
        held, stacked = self.held, {}
        layout = self.layout if models.shape[1] == self.layout.size else self.layout.without_statistics()
        for name, values in layout.split(models).items():
            if name in self.by_feature:
                rows = (values.mT if self.by_feature[name] else values).contiguous().flatten(0, 1)
                out = into[name][0].view(-1, rows.shape[1]).detach() if into else None
                stacked[name] = torch.index_select(rows, 0, held.features if len(models) == 1 else held.keys, out=out)
            else:
                stacked[name] = values.expand(self._count, *values.shape[1:]).clone(
                    memory_format=torch.contiguous_format
                )
        return stacked

    def by_client(self, name: str, values: Tensor) -> Tensor:
        """A view of clients x the entry's shape. A matrix by feature must have all its rows."""
        if name not in self.by_feature:
            return values
        values = values.unflatten(0, (self._count, -1))
        return values.mT if self.by_feature[name] else values

    def flattened(self, name: str, values: Tensor) -> Tensor:
        return self.by_client(name, values).reshape(self._count, -1)

    def frozen(self, which: Frozen) -> Stacked:
        if which not in self._frozen:
            if (models := self._flat[which]) is None:
                raise ValueError(NOT_KEPT)
            self._frozen[which] = self.stack(models)
        return self._frozen[which]

    def starts(self) -> Stacked:
        return self.stack(self._starts) if self._anchored else self.frozen("received")

    @torch.no_grad()
    def weights(self) -> tuple[Tensor, Tensor]:
        self.held.require_all()
        weights = torch.cat([self.flattened(name, values) for name, values in self._trainable.items()], 1)
        return weights, self._starts[:, : weights.shape[1]].expand_as(weights)

    @torch.no_grad()
    def load(self, weights: Tensor) -> None:
        self._products.clear()
        for name, values in self.stack(weights).items():
            self.values[name].copy_(values)

    def squared_distance(self) -> Tensor:
        """A leaf. The optimiser carries its gradient on to the weights, in the pass that it makes over them anyway."""
        if self._idle is None:
            self.held.require_all()
        total = torch.zeros(self._count, dtype=torch.float64, device=self.held.keys.device)
        if self._steps or self._anchored:
            for name, values in self._trainable.items():
                gaps = (values.detach() - self.frozen("received")[name]).view(len(values), math.prod(values.shape[1:]))
                squares = torch.linalg.vector_norm(gaps, dim=1).double().square_()
                total.index_add_(0, self.segments_of(name).owner, squares)
            if self._idle:
                by_feature = self._idle.squares(self._steps)
                total.add_(by_feature.sum()).index_add_(0, self.held.rows.owner, -by_feature[self.held.features])
        self._distance = total.clamp_(min=0).float()
        return self._distance.requires_grad_()

    def projected(self, weights: Tensor) -> Tensor | None:
        """The group's sparse features times one of our matrices. Also a leaf, which the optimiser keeps up to date."""
        name = next((name for name in self.by_feature if self.values[name] is weights), None)
        if name is not None and name not in self._products:
            with torch.no_grad():
                self._products[name] = (self._features @ weights).requires_grad_()
        return None if name is None else self._products[name]

    def passes(self, group: Group, key: int, *, slopes: bool = False) -> "_Passes":
        self._distance = None
        return _Passes(self, self.held if group is self.held.group else HeldRows(group, True), key, slopes)

    def leaves(self) -> list[Tensor]:
        return [
            *self._trainable.values(),
            *self._products.values(),
            *([] if self._distance is None else [self._distance]),
        ]

    def optimizer(self, names: Sequence[str] | None = None, rate: float = 1) -> Descend:
        descent = SegmentDescent(self._schedule.faster(rate), self._count, self.held.keys.device)
        descent.blanks = {name: (space[1], space[2]) for name, space in self._space.items()}
        return _Optimizer(self, list(self._trainable if names is None else names), descent)

    def resumed_optimizer(self, moments: Moments, ids: Tensor) -> "_Optimizer":
        descent = SegmentDescent(self._schedule, self._count, ids.device)
        means, variances = (self.stack(moments.values[ids, which]) for which in (0, 1))
        descent.resume({name: (means[name], variances[name]) for name in means}, moments.steps[ids])
        return _Optimizer(self, list(self._trainable), descent)

    def segments_of(self, name: str) -> Segments:
        return self.held.rows if name in self.by_feature else self._one_row_each

    @torch.no_grad()
    def remember(self, flags: Tensor) -> None:
        for name, values in self.values.items():
            chosen = flags[self.segments_of(name).owner].view(-1, *[1] * (values.dim() - 1))
            self._remembered[name] = values.where(chosen, self._remembered.get(name, values))

    @torch.no_grad()
    def recall(self) -> None:
        self._products.clear()
        for name, values in self._remembered.items():
            self.values[name].copy_(values)

    def descend(self, descent: SegmentDescent, loss: Tensor, names: list[str]) -> None:
        """Like torch's optimisers, it leaves alone those of the parameters that the loss does not use."""
        leaves = {("weights", name): self._trainable[name] for name in names}
        leaves |= {("product", name): product for name, product in self._products.items() if name in names}
        leaves |= {} if self._distance is None else {("distance", ""): self._distance}
        found = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), allow_unused=True), strict=True))
        in_distance = found.get(("distance", ""))
        if self._idle:
            self._idle.follow(self._steps, None if in_distance is None else 2 * in_distance)
        self._steps += 1
        for name in names:
            gradient, in_product = found["weights", name], found.get(("product", name))
            pull = None if in_distance is None else (2 * in_distance, self.frozen("received")[name])
            projection = None if in_product is None else Projection(self._features, self.held.group.nodes, in_product)
            if gradient is not None or pull or projection:
                self._products.pop(name, None)
                product = descent.step(name, self.values[name], gradient, self.segments_of(name), pull, projection)
                if product is not None:
                    self._products[name] = product.requires_grad_()

    @property
    def _features(self) -> Sparse:
        return self.held.matrix(self.held.group.features)

    @cached_property
    def _one_row_each(self) -> Segments:
        return Segments(torch.arange(self._count + 1, device=self.held.keys.device))


class _Optimizer:
    def __init__(self, models: StackedModels, names: list[str], descent: SegmentDescent) -> None:
        self._models, self._names, self._descent = models, names, descent

    def __call__(self, loss: Tensor, active: Tensor | None) -> None:
        self._descent.advance(active)
        self._models.descend(self._descent, loss, self._names)

    def store(self, moments: Moments, ids: Tensor) -> None:
        """A client whose training diverged starts afresh."""
        models, pairs = self._models, self._descent.moments.items()
        both = [torch.cat([models.flattened(name, pair[which]) for name, pair in pairs], 1) for which in (0, 1)]
        finite = (both[0].sum(1) + both[1].sum(1)).isfinite()
        moments.values[ids] = torch.stack(both, 1).masked_fill_(~finite[:, None, None], 0)
        moments.steps[ids] = (self._descent.steps * finite).to(moments.steps)


class _Passes:
    def __init__(self, models: StackedModels, held: HeldRows, key: int, slopes: bool) -> None:
        self._models, self._held, self._dropout = models, held, Dropout(key, held.group.numbers)
        self._slopes = Slopes(held)
        projected = models.projected if held is models.held else None
        self._inputs = Inputs(held, held.group.features, self._slopes if slopes else None, projected=projected)

    def run(self, edges: Adjacency, features: Features | None, order: Tensor | None, dropout: bool) -> Pass:
        x = self._inputs
        if features is not None or order is not None:
            x = Inputs(self._held, x.features if features is None else features, x.slopes, order)
        return self._run(self._models.values, x, edges, dropout)

    def run_frozen(self, which: Frozen) -> Pass:
        return self._run(self._models.frozen(which), self._inputs, self._held.group.edges, False)

    def squared_distance(self) -> Tensor:
        return self._models.squared_distance()

    def squared_slopes(self, scores: Tensor, columns: Tensor | None) -> Tensor:
        return self._slopes.squared(scores, columns)

    def _run(self, own: Stacked, x: Inputs, edges: Adjacency, training: bool) -> Pass:
        return self._models.net.run(own, x, edges, self._dropout, training=training, dense=not self._models.by_feature)
