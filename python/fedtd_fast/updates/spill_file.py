"""A temporary file of updates. It has no name, so it vanishes with the process however that ends."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch

from fedtd_fast.errors import InputError
from fedtd_fast.ops.arrays import empty
from fedtd_fast.updates.base import Updates
from fedtd_fast.updates.dense import DenseUpdates
from fedtd_fast.updates.row_sparse import RowSparseUpdates

Part = DenseUpdates | RowSparseUpdates

_ADVICE = "Raise memory_budget, set TMPDIR to a folder with more room, or use fewer clients per round."


def in_memory(updates: Updates, rows: slice = slice(None)) -> Part:
    part = updates.run(rows)
    assert isinstance(part, Part)
    return part


@dataclass(frozen=True)
class Record:
    """Where a part lies, and how to put it together again."""

    offset: int
    kind: type[Part]
    tensors: tuple[tuple[torch.Size, torch.dtype], ...]
    device: torch.device


class SpillFile:
    """Reads and writes, not a mapping: mapped pages would count as the process's memory."""

    def __init__(self) -> None:
        with disk_errors():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, part: Part) -> Record:
        tensors = [getattr(part, field.name) for field in fields(part) if field.type is torch.Tensor]
        with disk_errors():
            offset = self._file.seek(0, 2)
            for tensor in tensors:
                left = _bytes_of(tensor.detach().cpu().contiguous())
                while left:
                    left = left[self._file.write(left) :]
        return Record(offset, type(part), tuple((tensor.shape, tensor.dtype) for tensor in tensors), part.device)

    def read(self, record: Record) -> Part:
        tensors = [empty(*shape, dtype=dtype, device=torch.device("cpu")) for shape, dtype in record.tensors]
        with disk_errors():
            self._file.seek(record.offset)
            for left in map(_bytes_of, tensors):
                while left:
                    if not (count := self._file.readinto(left)):
                        raise OSError("the file ends early")
                    left = left[count:]
        parts: list[Any] = [tensor.to(record.device) for tensor in tensors]
        return record.kind(*parts)


def require_disk(size: int, what: str = "a round's updates") -> None:
    """Refuses before any training if they would not fit on the disk either."""
    with disk_errors():
        folder = tempfile.gettempdir()
        free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(
            f"{what} take about {size / 1e6:,.1f} MB, more than fits memory_budget or the "
            f"{free / 1e6:,.1f} MB free in {folder}. {_ADVICE}"
        )


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.numpy().reshape(-1).data.cast("B")


@contextmanager
def disk_errors(what: str = "updates") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot keep the {what} that exceed memory_budget in a temporary file: {error}. {_ADVICE}"
        ) from error
