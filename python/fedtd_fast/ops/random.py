"""The kernels' random numbers (csrc/common/random.h) in NumPy, so that references draw exactly what kernels draw."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MASK = 2**64 - 1
# One key, or an array of them.
Key = TypeVar("Key", int, NDArray[np.uint64])


def derive(key: Key, *path: int) -> Key:
    """The key of a sub-stream: one SplitMix64 step for each number in `path`."""
    state: Any = key
    for number in path:
        state = (state + ((number + 1) * 0x9E3779B97F4A7C15 & _MASK)) & _MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state = state ^ state >> 31
    return state


def bits(key: Key, counters: ArrayLike) -> NDArray[np.uint32]:
    low, high = np.asarray(key & 0xFFFFFFFF, np.uint32), np.asarray(key >> 32, np.uint32)
    return _scramble(_scramble(np.asarray(counters).astype(np.uint32) ^ low) + high)


def survives(key: Key, counters: ArrayLike, rate: float) -> NDArray[np.bool_]:
    """False with probability `rate`."""
    return (bits(key, counters) >> 8).astype(np.float32) * np.float32(2**-24) >= np.float32(rate)


def below(key: Key, counters: ArrayLike, limit: ArrayLike) -> NDArray[np.int64]:
    return (bits(key, counters).astype(np.int64) * np.asarray(limit)) >> 32


def permuted(key: int, places: ArrayLike, count: int) -> NDArray[np.int64]:
    """Where a random permutation of 0 to `count` - 1 takes these places."""
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    values, mask = np.array(places, np.int64), (1 << half) - 1
    outside = np.ones(values.shape, bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for turn in range(4):
            left, right = right, left ^ (bits(key, 4 * right + turn) & mask)
        values[outside] = left << half | right
        outside = values >= count
    return values


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return (x ^ x >> 16).astype(np.uint32, copy=False)
