"""Work on sparse features that outlives the graphs around them. An attack that retrains its triggers keeps making new
graphs, but those share their sparse values."""

from collections.abc import Callable
from dataclasses import dataclass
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
        if not values.is_cpu or any(tensor.is_inference() for tensor in (values, *indices)):
            return compute()
        kept = self._kept.pop(values, None)
        if kept is None or not kept.holds_for(values, indices):
            del kept
            kept = _Kept(indices, _writes(values, *indices), compute())
        self._kept[values] = kept
        return kept.result


@dataclass(frozen=True)
class _Kept:
    indices: tuple[Tensor, ...]
    writes: list[int]
    result: Any

    def holds_for(self, values: Tensor, indices: tuple[Tensor, ...]) -> bool:
        return self.writes == _writes(values, *self.indices) and all(
            old is new or torch.equal(old, new) for old, new in zip(self.indices, indices, strict=True)
        )


def _writes(*tensors: Tensor) -> list[int]:
    """How often each was changed in place, as a user's attack may do. Torch does not count that in inference mode."""
    return [tensor._version for tensor in tensors]
