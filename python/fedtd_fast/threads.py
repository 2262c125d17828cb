"""The thread count, which torch and the native kernels share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def limited_to(count: int) -> Iterator[None]:
    """With a count of 1, torch's sums and matrix products no longer depend on the run's `threads`."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
