"""The thread count, which torch and the native kernels share."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from threadpoolctl import ThreadpoolController


@contextmanager
def limited_to(count: int) -> Iterator[None]:
    """With a count of 1, torch's sums and matrix products no longer depend on the run's `threads`."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def flushing_subnormals() -> Iterator[None]:
    """This thread takes numbers below 10⁻³⁸ for zero. Products with them are many times slower."""
    was_flushing = not torch.tensor(torch.finfo(torch.float32).tiny) / 2
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def single_threaded_numpy() -> AbstractContextManager[object]:
    """The same for NumPy and SciPy, whose matrix products have threads of their own."""
    return _pools().limit(limits=1, user_api="blas")


@functools.cache
def _pools() -> ThreadpoolController:
    """Finding the loaded libraries is slow, so it is done once, with SciPy's among them."""
    importlib.import_module("scipy.linalg")
    return ThreadpoolController()
