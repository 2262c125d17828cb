"""Keeps slow set-up work (partitions, triggers, warm-ups) on disk, so that runs and processes share it."""

import contextlib
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import filelock
import platformdirs
import torch
from torch import Tensor

from fedtd_fast.storage import checksums, fingerprints

T = TypeVar("T")
R = TypeVar("R")
_has_other_work = ContextVar("has_other_work", default=False)
_elsewhere: list[Path] = []


class _BeingMade(Exception):
    """Another process is computing the entry."""


def directory() -> Path:
    return Path(os.environ.get("FEDTD_CACHE") or platformdirs.user_cache_dir("fedtd-fast"))


@contextlib.contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    """Entries are read and written there instead, by all threads. Downloads stay where they are."""
    _elsewhere.append(folder)
    try:
        yield
    finally:
        _elsewhere.pop()


def digest(*tensors: Tensor) -> str:
    """A short fingerprint of the tensors' shapes, types and contents."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().contiguous().numpy().data)
    return hasher.hexdigest()[:32]


@functools.cache
def source_digest(package: str = "") -> str:
    """A fingerprint of one of our packages or files (all by default), so that changed code never meets old work."""
    path = Path(__file__).parent / package
    return fingerprints.of_files(sorted(path.rglob("*.py")) if path.is_dir() else [path])


def shared_out(work: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
    """`work` for each job. One whose entry another process is computing is begun again after the others, so that
    processes that need the same entries divide them."""
    done = {}
    token = _has_other_work.set(True)
    try:
        for number, job in enumerate(jobs):
            with contextlib.suppress(_BeingMade):
                done[number] = work(job)
    finally:
        _has_other_work.reset(token)
    return [done[number] if number in done else work(job) for number, job in enumerate(jobs)]


def cached(
    name: str, inputs: Mapping[str, Any], compute: Callable[[], dict[str, Tensor]], *, code: Sequence[str]
) -> dict[str, Tensor]:
    """`compute()`, on the CPU. `inputs` is all that it depends on, as JSON, and `code` the packages that it runs.

    A damaged or unwritable cache only costs time.
    """
    described = json.dumps([inputs, [source_digest(package) for package in code], torch.__version__], sort_keys=True)
    path = (
        (_elsewhere[-1] if _elsewhere else directory())
        / name
        / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.safetensors"
    )
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path.with_suffix(".lock"))
            try:
                stack.enter_context(lock.acquire(blocking=not _has_other_work.get()))
            except filelock.Timeout:
                raise _BeingMade from None
        # Work that has begun is not given up for an entry that it needs.
        stack.callback(_has_other_work.reset, _has_other_work.set(False))
        try:
            tensors, checked = checksums.read_tensors(path)
            if checked:
                return tensors
        except checksums.Damaged as error:
            logging.getLogger(__name__).warning("The cache entry %s is damaged (%s), and is made again.", path, error)
        except OSError:
            pass
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in compute().items()}
        with contextlib.suppress(OSError):
            path.with_suffix(".partial").write_bytes(checksums.encode_tensors(tensors))
            path.with_suffix(".partial").replace(path)
        return tensors
