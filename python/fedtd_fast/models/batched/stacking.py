"""Runs a module's own code on the rows of many clients, by giving its parameters each client's values.

The module keeps its parameters, which then only stand for the stacked ones: every torch function that is given one is
redirected here. Sparse features have such a stand-in too. What has no rule raises `Unbatchable`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedtd_fast.models.batched.inputs import Dropout, Inputs
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.passes import Group
from fedtd_fast.ops.segments import Segments
from fedtd_fast.ops.sparse import grouped

# What a stand-in answers for itself.
DESCRIPTIONS = {"size", "dim", "numel", "__len__", "is_floating_point", "shape", "ndim", "dtype", "device", "layout"}
DESCRIPTIONS |= {"is_sparse", "is_cuda", "is_nested", "requires_grad", "new_zeros", "new_ones", "new_full", "new_empty"}
ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "rsub", "radd", "rmul", "rtruediv", "iadd", "isub", "imul"}
ARITHMETIC |= {"itruediv", "pow", "maximum", "minimum", "addcmul", "lerp"}


class Unbatchable(Exception):
    """Its text completes a sentence about a layer."""


class DenseNeeded(Exception):
    """The module does something with its features other than multiply them by a parameter."""


class Stacking(TorchFunctionMode):
    """For one pass. `stacked` has each client's values of the module's tensors, and `rows_held` those by feature.

    Both go by `id`. Without `rows_held`, any matrix may multiply the features, and `multiplied` notes those that do.
    """

    def __init__(
        self,
        group: Group,
        edges: Adjacency,
        dropout: Dropout | None,
        stacked: Mapping[int, Tensor],
        rows_held: Mapping[int, Tensor] | None,
    ) -> None:
        super().__init__()
        self.group, self.edges, self._dropout, self._rows_held = group, edges, dropout, rows_held
        self._real: dict[int, Tensor | Inputs] = {**stacked, **(rows_held or {})}
        self._stand_ins: list[Tensor] = []
        self._edge_rows: _EdgeRows | None = None
        self.multiplied: dict[int, bool] = {}
        self.used_otherwise: set[int] = set()
        self.drops_features = False
        self.dropout_rates: set[float] = set()

    def stand_in(self, real: Tensor | Inputs) -> Tensor:
        """It holds NaN, so that any use which escapes the rules shows."""
        shape = (real.features.num_nodes, real.features.width) if isinstance(real, Inputs) else real.shape[1:]
        self._stand_ins.append(torch.full((), torch.nan, device=self.group.graph.device).expand(shape))
        self._real[id(self._stand_ins[-1])] = real
        return self._stand_ins[-1]

    def features_behind(self, value: Any) -> Inputs | None:
        return real if isinstance(real := self._real.get(id(value)), Inputs) else None

    def stacked(self, value: Tensor) -> Tensor:
        """With a first dimension for the clients, also of a frozen parameter."""
        real = self._real.get(id(value))
        if isinstance(real, Inputs) or id(value) in (self._rows_held or ()):
            raise DenseNeeded
        self.used_otherwise.add(id(value))
        return value.expand(len(self.group.rows), *value.shape) if real is None else real

    @contextmanager
    def on_edges(self, edge_index: Tensor) -> Iterator[None]:
        """Meanwhile a row is one of these edges."""
        before, self._edge_rows = self._edge_rows, _EdgeRows(self.group.nodes, edge_index)
        try:
            yield
        finally:
            self._edge_rows = before

    def rows_of(self, values: Tensor) -> "Segments | _EdgeRows":
        if self.features_behind(values):
            raise DenseNeeded
        candidates = (self.group.nodes, self.group.rows) if self._edge_rows is None else (self._edge_rows,)
        for rows in candidates if id(values) not in self._real else ():
            if values.shape[:1] == (rows.rows,):
                return rows
        raise Unbatchable("uses a parameter or dropout on values that do not have a row per node")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name == "dropout":
            return self._drop(*args, **kwargs | ({"inplace": True} if func.__name__.endswith("_") else {}))
        operands = [value for value in _flat(args, kwargs) if isinstance(value, Tensor)]
        if name in DESCRIPTIONS or not any(id(value) in self._real for value in operands):
            return func(*args, **kwargs)
        if name in ("float", "contiguous") and self.features_behind(args[0]):
            return args[0]
        on_features = any(map(self.features_behind, operands))
        if not on_features and all(id(value) in self._real or not value.dim() for value in operands):
            return self._on_parameters(func, args, kwargs, operands)
        if name in ARITHMETIC:
            return self._arithmetic(func, args, kwargs, operands)
        if name in RULES:
            return getattr(self, RULES[name])(*args, **kwargs)
        if on_features:
            raise DenseNeeded
        raise Unbatchable(f"gives a parameter to {name}, which has no batched form")

    def _on_parameters(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """Such as 1 + ε: the result stands for each client's."""
        own = [value for value in operands if id(value) in self._real]

        def for_one(*values: Tensor) -> Any:
            return _call(func, args, kwargs, dict(zip(map(id, own), values, strict=True)))

        return tree_map_only(Tensor, self.stand_in, torch.vmap(for_one)(*map(self.stacked, own)))

    def _arithmetic(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Tensor:
        own = {id(value): self.stacked(value) for value in operands if id(value) in self._real}
        like = max((value for value in operands if id(value) not in own), key=Tensor.dim)
        return _call(func, args, kwargs, {key: self._spread(values, like) for key, values in own.items()})

    def _spread(self, stacked: Tensor, like: Tensor) -> Tensor:
        """Each row's client's values, shaped to broadcast against `like`."""
        shape = (1,) * (like.dim() - stacked.dim() + 1) + stacked.shape[1:]
        if len(shape) > like.dim() or shape[0] != 1:
            raise Unbatchable("has a parameter with a value per node")
        return self.rows_of(like).spread(stacked.reshape(len(stacked), *shape[1:]))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self._product(input, weight, transposed=True)
        return product.clone() if bias is None else product + self._spread(self.stacked(bias), product)

    def _matmul(self, input: Tensor, other: Tensor) -> Tensor:
        # A copy, since the module may write to it.
        return self._product(input, other, transposed=False).clone()

    def _addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        product = self._product(mat1, mat2, transposed=False)
        return alpha * product + beta * (
            self._spread(self.stacked(input), product) if id(input) in self._real else input
        )

    def _product(self, values: Tensor, weight: Tensor, *, transposed: bool) -> Tensor:
        if weight.dim() != 2:
            raise Unbatchable("multiplies by a parameter that is not a matrix")
        if x := self.features_behind(values):
            return x.times(self._by_feature(weight, transposed))
        rows, weights = self.rows_of(values), self.stacked(weight)
        if values.dim() == 2:
            return rows.matmul(values, weights, transposed=transposed)
        if values.dim() == 3:
            return torch.stack([rows.matmul(part, weights, transposed=transposed) for part in values.unbind(1)], 1)
        raise Unbatchable(f"multiplies values of {values.dim()} dimensions")

    def _by_feature(self, weight: Tensor, transposed: bool) -> Tensor:
        if self._rows_held is not None:
            if id(weight) not in self._rows_held:
                raise DenseNeeded
            return self._rows_held[id(weight)]
        real = self._real.get(id(weight))
        if not isinstance(real, Tensor) or self.multiplied.setdefault(id(weight), transposed) != transposed:
            raise DenseNeeded
        return (real.mT if transposed else real).flatten(0, 1)

    def _layer_norm(
        self, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        self.rows_of(input)
        return self.affine(functional.layer_norm(input, normalized_shape, eps=eps), weight, bias)

    def _rms_norm(self, input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
        self.rows_of(input)
        return self.affine(functional.rms_norm(input, normalized_shape, eps=eps), weight, None)

    def _prelu(self, input: Tensor, weight: Tensor) -> Tensor:
        return input.where(input > 0, self._spread(self.stacked(weight), input) * input)

    def affine(self, values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        values = values if weight is None else values * self._spread(self.stacked(weight), values)
        return values if bias is None else values + self._spread(self.stacked(bias), values)

    def _drop(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **train: bool
    ) -> Tensor:
        if not (train.get("train", training) and p):
            return input
        self.dropout_rates.add(p)
        if x := self.features_behind(input):
            if inplace:
                raise Unbatchable("drops out its features in place")
            if x.mix:
                raise DenseNeeded
            self.drops_features = True
            return input if self._dropout is None else self.stand_in(x.dropped(self._dropout, p))
        rows = self.rows_of(input)
        if self._dropout is None:
            return input
        dropped = (
            rows.dropped(input, self._dropout, p) if isinstance(rows, _EdgeRows) else self._dropout(input, p, rows)
        )
        return input.copy_(dropped) if inplace else dropped


RULES = {name: f"_{name}" for name in ("linear", "matmul", "addmm", "layer_norm", "rms_norm", "prelu")} | {
    "mm": "_matmul"
}


class _EdgeRows:
    """As `Segments`, for a row per edge, whose clients come in any order."""

    def __init__(self, nodes: Segments, edge_index: Tensor) -> None:
        self._nodes, self._targets, self.rows = nodes, edge_index[1], edge_index.shape[1]

    @cached_property
    def _owner(self) -> Tensor:
        return self._nodes.owner.index_select(0, self._targets)

    @cached_property
    def _sorting(self) -> tuple[Segments, Tensor]:
        ptr, order = grouped(self._owner, len(self._nodes))
        return Segments(ptr), order.long()

    def spread(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._owner)

    def matmul(self, x: Tensor, weights: Tensor, *, transposed: bool) -> Tensor:
        segments, order = self._sorting
        return self._restored(segments.matmul(x.index_select(0, order), weights, transposed=transposed))

    def dropped(self, values: Tensor, dropout: Dropout, rate: float) -> Tensor:
        return values * self._restored(dropout.factors(rate, self._sorting[0], values.shape[1:]))

    def _restored(self, by_client: Tensor) -> Tensor:
        return torch.empty_like(by_client).index_copy(0, self._sorting[1], by_client)


def name_of(func: Any) -> str:
    """Of a torch function or a tensor's property, without the underscores of an operator or of an in-place form."""
    name = getattr(func, "__name__", "")
    name = func.__self__.__name__ if name == "__get__" else name
    return name if name == "__len__" else name.strip("_")


def _flat(args: Any, kwargs: Mapping[str, Any]) -> Iterator[Any]:
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, list | tuple) else (value,)


def _call(func: Callable[..., Any], args: Any, kwargs: Any, replacements: Mapping[int, Tensor]) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda value: replacements.get(id(value), value), (args, kwargs))
    return func(*args, **kwargs)
