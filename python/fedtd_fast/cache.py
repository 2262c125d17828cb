"""Keeps slow set-up work (partitions, triggers, warm-ups) on disk, so that runs and processes share it."""

import contextlib
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch
from torch import Tensor

from fedtd_fast.storage import checksums, fingerprints


def directory() -> Path:
    return Path(os.environ.get("FEDTD_CACHE") or platformdirs.user_cache_dir("fedtd-fast"))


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


def cached(
    name: str, inputs: Mapping[str, Any], compute: Callable[[], dict[str, Tensor]], *, code: Sequence[str]
) -> dict[str, Tensor]:
    """`compute()`, on the CPU. `inputs` is all that it depends on, as JSON, and `code` the packages that it runs.

    A damaged or unwritable cache only costs time.
    """
    described = json.dumps([inputs, [source_digest(package) for package in code], torch.__version__], sort_keys=True)
    path = directory() / name / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.safetensors"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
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
