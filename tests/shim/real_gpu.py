"""What the mock GPU reports by itself, asked of a real one."""

import traceback
import warnings
from contextlib import contextmanager

import torch


def callers():
    """The innermost functions of the package that are running now."""
    frames = [frame for frame in traceback.extract_stack() if "fedtd_fast" in frame.filename]
    return " > ".join(f"{frame.name}:{frame.lineno}" for frame in frames[-3:])


@contextmanager
def counting_waits():
    """Yields a list, to which it adds each place where torch says that the host waits for the GPU."""
    found = []

    def note(message, *_):
        if "called a synchronizing CUDA operation" in str(message):
            found.append(callers())

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
