"""The only door to the compiled extension.

A *target* is one compiled version of the kernels: `baseline`, `avx2` or `avx512` for CPU tensors and `cuda` for CUDA
tensors. Test builds add `shim`, the CUDA sources compiled to run on CPU tensors.
"""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from fedtd_fast.errors import InputError, unknown_name

# After torch, so that the extension shares torch's OpenMP runtime and does not load a second one.
_native = importlib.import_module("fedtd_fast._native")

TARGETS: tuple[str, ...] = tuple(_native.targets)
"""The targets that this build holds and this processor can run."""

INSTRUCTION_SETS = tuple(name for name in TARGETS if name not in ("cuda", "shim"))
"""The usable CPU targets, slowest first."""

_CPU = torch.device("cpu")
# Quicker to rule out than by `isinstance`.
_PLAIN = frozenset({int, float, bool, type(None), dict, list, str})

_forced_target: str | None = None


def cpu_target() -> str:
    """The target that CPU tensors go to: the widest instruction set, unless `FEDTD_INSTRUCTION_SET` names another."""
    if _forced_target:
        return _forced_target
    name = os.environ.get("FEDTD_INSTRUCTION_SET") or INSTRUCTION_SETS[-1]
    if name not in INSTRUCTION_SETS:
        raise unknown_name("FEDTD_INSTRUCTION_SET", name, INSTRUCTION_SETS)
    return name


@contextmanager
def use_cpu_target(name: str) -> Iterator[None]:
    """Send CPU tensors to this target, in the whole process. For tests and diagnosis."""
    global _forced_target
    if name == "cuda" or name not in TARGETS:
        raise unknown_name("CPU target", name, set(TARGETS) - {"cuda"})
    previous, _forced_target = _forced_target, name
    try:
        yield
    finally:
        _forced_target = previous


def runs_cuda_sources(device: torch.device) -> bool:
    """Whether tensors on this device go to the kernels of csrc/cuda, whose workspaces differ from the CPU's."""
    return device.type != "cpu" or _forced_target == "shim"


def call(name: str, /, *args: Any, **fields: Any) -> Any:
    """Run a kernel on the device of its tensors, with torch's thread count or current stream.

    Tensors cross without copies and must be contiguous. `None` stands for an empty array. CUDA work is only queued;
    torch's allocator reuses memory in the order of the stream, so temporaries may be dropped at once.
    """
    # Some rounds make hundreds of calls, so each value is looked at once.
    values = [*args, *fields.values()]
    places = [at for at, value in enumerate(values) if type(value) not in _PLAIN and isinstance(value, torch.Tensor)]
    devices = {_CPU if values[at].is_cpu else values[at].device for at in places}
    if len(devices) > 1:
        raise InputError(f"{name} needs its arrays on one device, not on {' and '.join(sorted(map(str, devices)))}")
    context, kernel = _context(name, devices.pop() if devices else _CPU), getattr(_native, name)
    for at in places:
        values[at] = export(values[at])
    if not fields:
        return kernel(context, *values)
    return kernel(context, *values[: len(args)], **dict(zip(fields, values[len(args) :], strict=True)))


def export(value: Any) -> Any:
    """A tensor as the capsule that the extension reads, and anything else as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    return to_dlpack(value.detach() if value.requires_grad else value)


@functools.cache
def _cpu_context(target: str, threads: int) -> Any:
    return _native.Context(_native.targets[target], threads, 0, 0)


def _context(name: str, device: torch.device) -> Any:
    if device is _CPU or device.type == "cpu":
        return _cpu_context(cpu_target(), torch.get_num_threads())
    if device.type != "cuda":
        raise InputError(f"{name} runs on the CPU and on CUDA devices, not on {device}")
    if "cuda" not in TARGETS:
        raise InputError(f"{name} was given CUDA arrays, but fedtd-fast was built without CUDA: reinstall it with nvcc")
    return _native.Context(_native.targets["cuda"], 1, device.index, torch.cuda.current_stream(device).cuda_stream)
