"""Tries a user's module without changing it, and refuses one that carries something from one input to the next."""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtd_fast.errors import InputError
from fedtd_fast.models.own import seeded

REMEMBERS = (
    "the model remembers {0}: what it gives for one depends on those that it saw before. One module serves all "
    "clients, so work everything out anew in each call of forward, and keep any counter of training steps in a buffer."
)


@contextmanager
def without_trace(module: nn.Module) -> Iterator[None]:
    """Afterwards its attributes and its tensors' values are as before, but for a layer that has built its weights."""
    layers = [(layer, _weights_built(layer), list(_containers(layer))) for layer in module.modules()]
    contents = {id(held): held.copy() for _, _, containers in layers for held in containers}
    attributes = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    # A lazy layer may also give its other parameters their first values only in its first call.
    parameters = [] if any(map(is_lazy, module.parameters())) else module.parameters()
    # Edges remembered from a larger graph must raise an error, not write out of bounds.
    checked = torch.sparse.check_sparse_tensor_invariants()
    with _values_kept([*parameters, *module.buffers(), *attributes]), checked:
        try:
            yield
        finally:
            for containers in [held for layer, built, held in layers if _weights_built(layer) == built]:
                for held in containers:
                    _refill(held, contents[id(held)])


@torch.no_grad()
def require_no_memory(module: nn.Module, calls: Sequence[Callable[[], Tensor]], what: str, *, training: bool) -> None:
    """Each of `calls` runs it on another input. In training its buffers may change, as they are reset for each client.

    A call that fails, or that is random whatever the seed, proves nothing here.
    """

    def answer(call: Callable[[], Tensor]) -> Tensor | None:
        with seeded(0), _values_kept(list(module.buffers()) if training else []):
            try:
                module.train(training)
                return call().clone()
            except Exception:
                return None

    def first_answer(call: Callable[[], Tensor]) -> Tensor | None:
        with without_trace(module):
            return answer(call)

    with without_trace(module):
        in_turn = [answer(call) for call in calls]
    for call, later in zip(calls[1:], in_turn[1:], strict=True):
        first = first_answer(call)
        if first is not None and not _same(first, later) and _same(first, first_answer(call)):
            raise InputError(REMEMBERS.format(what))


@contextmanager
def _values_kept(tensors: list[Tensor]) -> Iterator[None]:
    kept = [(own, own.detach().clone()) for own in tensors if not is_lazy(own) and own.layout == torch.strided]
    try:
        yield
    finally:
        for own, values in kept:
            if own.shape != values.shape:
                own.data = values
            # A write would spoil any backward pass that is still to come.
            elif not torch.equal(own, values):
                own.data.copy_(values)


def _refill(held: Any, contents: Any) -> None:
    """Only if it has changed, since other threads may be reading what belongs to a class."""
    now, before = ([*own, *(own.values() if isinstance(own, dict) else ())] for own in (held, contents))
    if len(now) != len(before) or any(map(operator.is_not, now, before)):
        held.clear()
        (held.extend if isinstance(held, list) else held.update)(contents)


def _weights_built(layer: nn.Module) -> tuple[int, int]:
    return len(list(layer.parameters())), sum(map(is_lazy, (*layer.parameters(False), *layer.buffers(False))))


def _containers(layer: nn.Module) -> Iterator[Any]:
    """The dictionaries, lists and sets that hold a layer's state, in it, in its helper objects and in its class."""
    seen: set[int] = set()
    waiting = [vars(layer), *(value for name, value in vars(type(layer)).items() if not name.startswith("__"))]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or callable(value) or isinstance(value, Tensor | ModuleType | logging.Logger):
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | set):
            yield value
        if isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            waiting.append(attributes)


def _same(first: Tensor, second: Tensor | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)
