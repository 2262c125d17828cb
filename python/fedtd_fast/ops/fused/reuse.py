"""Work on sparse features that outlives the graphs around them. An attack that retrains its triggers keeps making new
graphs, but those share their sparse values."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")


class Latest:
    """Keeps the latest result for each tensor of values, for as long as that lives. A result must not refer to it."""

    def __init__(self) -> None:
        self._kept: Any = WeakIdKeyDictionary()

    def of(self, values: Tensor, indices: tuple[Tensor, ...], compute: Callable[[], T]) -> T:
        """`compute()`, which depends on `values` and `indices` alone. A GPU would be waited for to compare them."""
        if not values.is_cpu:
            return compute()
        kept = self._kept.pop(values, None)
        if kept is None or not all(
            old is new or torch.equal(old, new) for old, new in zip(kept[0], indices, strict=True)
        ):
            del kept
            kept = indices, compute()
        self._kept[values] = kept
        return kept[1]
