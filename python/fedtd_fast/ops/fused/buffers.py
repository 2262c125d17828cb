"""Large CPU arrays that are used again, because faulting in fresh pages can cost as much as a whole round."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedtd_fast.ops.fused.packing import LANES


class Recycler:
    """Hands its memory out again once the last tensor that views it has died, and never before."""

    def __init__(self) -> None:
        self._spare: deque[NDArray[np.float32]] = deque(maxlen=1)

    def empty(self, *shape: int, device: torch.device) -> Tensor:
        """Uninitialised float32 that starts on a cache line. CUDA's allocator recycles by itself."""
        size = math.prod(shape)
        if device.type != "cpu" or not size:
            return torch.empty(shape, device=device)
        memory = self._spare.pop() if self._spare else np.empty(0, np.float32)
        if len(memory) < size + LANES:
            del memory
            memory = np.empty(size + LANES, np.float32)
        start = -memory.ctypes.data // memory.itemsize % LANES
        view = memory[start : start + size]
        weakref.finalize(view, self._spare.append, memory).atexit = False
        return torch.from_numpy(view).view(shape)
