"""Large CPU arrays that are used again, because faulting in fresh pages can cost as much as a whole round."""

import math
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedtd_fast.ops.fused.packing import LANES


class Recycler:
    """Hands its memory out again once the last tensor that views it has died, and never before."""

    def __init__(self) -> None:
        # No callback says when a view dies: Python would swallow a Ctrl-C that arrived while one ran.
        self._lent: list[tuple[weakref.ref[NDArray[np.float32]], NDArray[np.float32]]] = []

    def empty(self, *shape: int, device: torch.device) -> Tensor:
        """Uninitialised float32 that starts on a cache line. CUDA's allocator recycles by itself."""
        size = math.prod(shape)
        if device.type != "cpu" or not size:
            return torch.empty(shape, device=device)
        memory = max((own for view, own in self._lent if view() is None), key=len, default=np.empty(0, np.float32))
        self._lent = [(view, own) for view, own in self._lent if view() is not None and own is not memory]
        if len(memory) < size + LANES:
            del memory
            memory = np.empty(size + LANES, np.float32)
        start = -memory.ctypes.data // memory.itemsize % LANES
        view = memory[start : start + size]
        self._lent.append((weakref.ref(view), memory))
        return torch.from_numpy(view).view(shape)
