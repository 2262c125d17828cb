"""Which device a run uses, and why."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.ops import _extension
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

# Not measured on a GPU. Below both, one core needs seconds for a whole run, and so does starting CUDA.
FEWEST_GPU_CLIENTS, FEWEST_GPU_VALUES = 1000, 10_000_000


def is_small_graph_job(graph: Graphs, features: Features, participants: int) -> bool:
    """Whether `auto` should leave a GPU alone, given all clients' data and how many of them train in a round."""
    values = len(graph.neighbors) + len(features.values) + features.dense.numel()
    return participants < FEWEST_GPU_CLIENTS and values < FEWEST_GPU_VALUES


def choose_device(name: str, *, is_small: bool = False) -> tuple[torch.device, str]:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`, and the reason for it as a phrase.

    Under `auto`, a job that `is_small` stays on the CPU, and takes none of a GPU's memory.
    """
    if name == "cpu":
        return torch.device("cpu"), "as asked"
    if name == "auto" and is_small and torch.cuda.is_available():
        return torch.device("cpu"), "the graphs are small and the clients few; device 'cuda' takes the GPU anyway"
    match = re.fullmatch(r"auto|cuda(?::(\d{1,3}))?", name)
    if not match:
        raise unknown_name("device", name, ["auto", "cpu", "cuda", "cuda:N"])
    index = int(match[1]) if match[1] else None
    if obstacle := cuda_obstacle(index):
        if name == "auto":
            return torch.device("cpu"), obstacle
        raise InputError(f"cannot use device {name!r}: {obstacle}. Use device 'cpu' or 'auto'.")
    device = _cuda_device(index)
    return device, f"found {torch.cuda.get_device_name(device)}" if name == "auto" else "as asked"


def cuda_obstacle(index: int | None = None) -> str | None:
    """Why the kernels cannot run on that GPU (by default torch's current one), or None if they can."""
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU or driver"
    if index is not None and index >= torch.cuda.device_count():
        return f"torch finds {torch.cuda.device_count()} GPU(s), numbered from 0"
    if "cuda" not in _extension.TARGETS:
        return "fedtd-fast was built without CUDA (reinstall it with nvcc on the PATH)"
    # Only a launch shows that the driver is new enough for our runtime and that the GPU can run our machine code.
    try:
        x = torch.zeros(1, device=_cuda_device(index))
        out = torch.zeros_like(x)
        _extension.call("probe", x, out)
        return None if out.item() == 1 else "a trial kernel gave a wrong answer on the GPU"
    except RuntimeError as error:
        return f"a trial kernel failed on the GPU ({str(error).splitlines()[0]})"


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """On a GPU, has torch's own operations sum in a fixed order too. One that cannot gives a warning."""
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Left on, this would fill each workspace with NaN before the kernels overwrite it.
    options: Any = torch.utils.deterministic
    fills, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        options.fill_uninitialized_memory = fills


def _cuda_device(index: int | None) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)
