"""Keeps the dataset that was read last, so that the cells of a study need not each read and check it again."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fedtd_fast.config import Config

_occasion: ContextVar[str | None] = ContextVar("occasion", default=None)
# At most one entry: the data, and the reader as reading left it.
_kept: dict[str, tuple[Any, dict[str, Any]]] = {}


@contextmanager
def shared_within(occasion: str) -> Iterator[None]:
    """Blocks that name one occasion read a dataset once. Outside them it is always read, since files change."""
    token = _occasion.set(occasion)
    try:
        yield
    finally:
        _occasion.reset(token)


def forget() -> None:
    _kept.clear()


def read_once(source: Any, config: Config, read: Callable[[Any, Config], Any]) -> Any:
    """Dealing copies what it takes from the data, so no run can alter them for the next."""
    if (occasion := _occasion.get()) is None:
        return read(source, config)
    key = repr([occasion, config.dataset, config.data_root, config.partition == "natural", type(source), vars(source)])
    if key not in _kept:
        forget()
        _kept[key] = read(source, config), copy.deepcopy(vars(source))
    whole, filled_in = _kept[key]
    vars(source).update(copy.deepcopy(filled_in))
    return whole
