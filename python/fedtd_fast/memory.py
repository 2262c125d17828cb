"""The memory budget: how many bytes of updates, pairwise matrices and workspace a run may hold at once."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import torch

from fedtd_fast.errors import InputError

SHARE_OF_FREE_MEMORY = 0.5
# Larger blocks are no faster, and a size that is usually the same keeps sums in the same order between machines.
LARGEST_BLOCK = 64 * 2**20

_budget: ContextVar[int | None] = ContextVar("memory_budget", default=None)


def default_budget(device: torch.device) -> int:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return int(SHARE_OF_FREE_MEMORY * free)


@contextmanager
def limited_to(size: int) -> Iterator[None]:
    token = _budget.set(size)
    try:
        yield
    finally:
        _budget.reset(token)


@contextmanager
def refusing_failed_allocations() -> Iterator[None]:
    """For what no `require` foresaw. On the CPU, torch says so in a plain `RuntimeError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise InputError(
            "the machine ran out of memory. Use fewer features, a smaller model, fewer clients per round or a lower "
            f"memory_budget. ({str(error).partition(chr(10))[0] or type(error).__name__})"
        ) from error


def budget() -> int:
    return _budget.get() or default_budget(torch.device("cpu"))


def _block_bytes() -> int:
    return min(LARGEST_BLOCK, budget() // 8)


def blocks(count: int, item_bytes: int) -> Iterator[slice]:
    """Cuts `count` items into runs that take a small part of the budget, leaving room for temporaries."""
    step = max(1, _block_bytes() // max(1, item_bytes))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def uneven_blocks(item_bytes: torch.Tensor) -> Iterator[slice]:
    """As `blocks`, for items of different sizes."""
    ends, limit = item_bytes.cumsum(0).tolist(), _block_bytes()
    start = 0
    while start < len(ends):
        stop = max(start + 1, bisect_right(ends, limit + (ends[start - 1] if start else 0)))
        yield slice(start, stop)
        start = stop


def require(size: int, what: str) -> None:
    """Refuses a job that must hold more than the budget."""
    if size > budget():
        raise InputError(
            f"{what} needs about {size / 1e6:,.1f} MB, but memory_budget is {budget() / 1e6:,.1f} MB. "
            "Raise memory_budget, or use fewer clients per round or a smaller model."
        )
