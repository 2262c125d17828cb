"""This machine's limits on one thread, and how near a kernel comes to them."""

import timeit
from functools import cache

import numpy as np
import torch

from bench.ratios import all_threads


def _best_seconds(*calls):
    with all_threads(1):
        return min(min(timeit.repeat(call, number=1, repeat=5)) for call in calls)


@cache
def bandwidth():
    """Bytes read per second from an array far larger than the caches, by the best of three library loops."""
    values = np.ones(2**27, np.float32)
    half = len(values) // 2
    loops = values.max, torch.from_numpy(values).sum, lambda: values[:half] @ values[half:]
    return values.nbytes / _best_seconds(*loops)


@cache
def arithmetic_peak():
    """float32 operations per second of a large matrix product, by the better of NumPy's and torch's BLAS."""
    a, b, out = np.ones((3, 1536, 1536), np.float32)
    ta, tb, tout = map(torch.from_numpy, (a, b, out))
    return 2 * len(a) ** 3 / _best_seconds(lambda: np.matmul(a, b, out=out), lambda: torch.mm(ta, tb, out=tout))


def record_share(benchmark, capsys, *, moved=0, operations=0):
    """After a race: saves and prints the kernel's share of whichever limit binds it.

    `moved` is the bytes that must be read or written, and `operations` the float32 operations of the method used.
    """
    seconds = next(iter(benchmark.extra_info["ratios"].values()))["ours"]
    share, limit, peak, unit = max(
        (moved / seconds / bandwidth(), "bandwidth", bandwidth(), "GB/s"),
        (operations / seconds / arithmetic_peak(), "arithmetic peak", arithmetic_peak(), "GFLOP/s"),
    )
    benchmark.extra_info["limit"] = {"share": share, "of": limit, "per_second": peak}
    with capsys.disabled():
        print(f"\n{benchmark.name}: {share:.0%} of {limit} ({peak / 1e9:.1f} {unit})", end=" ")
