"""A study's folder. Every file appears whole or not at all, and a cell is finished once its record is there.

study.json             the cells that the study now consists of
results.csv            a row per finished cell
cells/KEY.json         a finished cell's result, less its history
details/KEY.json.gz    its history, attackers and label counts
failed/KEY.json        why its last attempt failed
work/                  locks and checkpoints

All but results.csv, which is never read, carry a checksum.
"""

import gzip
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from fedtd_fast.errors import InputError
from fedtd_fast.storage import checksums
from fedtd_fast.storage.files import move_aside, write_atomically, writing
from fedtd_fast.storage.migrations import FORMAT_VERSION, require_known_format

Record = dict[str, Any]


@dataclass(frozen=True)
class Store:
    folder: Path

    def manifest(self) -> Record:
        if (manifest := _read(self.folder / "study.json")) is None:
            raise InputError(f"{self.folder} holds no study: its study.json is missing or damaged.")
        return manifest

    def save_manifest(self, manifest: Mapping[str, Any]) -> None:
        _write(self.folder / "study.json", manifest)

    def finished_keys(self) -> set[str]:
        return {path.stem for path in (self.folder / "cells").glob("*.json")}

    def record(self, key: str) -> Record | None:
        record = _read(self.folder / "cells" / f"{key}.json")
        return record if record is not None and _is_whole(record) else None

    def is_damaged(self, key: str) -> bool:
        """Whether a cell that was finished has since lost its record or its details."""
        if not (self.folder / "cells" / f"{key}.json").exists():
            return False
        has_details = (self.folder / "details" / f"{key}.json.gz").exists()
        return self.record(key) is None or (has_details and self.details(key) is None)

    def details(self, key: str) -> Record | None:
        return _read(self.folder / "details" / f"{key}.json.gz")

    def failure(self, key: str) -> Record | None:
        return _read(self.folder / "failed" / f"{key}.json")

    def checkpoint(self, key: str) -> Path:
        return self.folder / "work" / f"{key}.checkpoint"

    def finish(self, key: str, record: Mapping[str, Any], details: Mapping[str, Any] | None) -> None:
        if details is not None:
            _write(self.folder / "details" / f"{key}.json.gz", details)
        _write(self.folder / "cells" / f"{key}.json", record)
        with writing(self.folder):
            for path in (self.folder / "failed" / f"{key}.json", self.checkpoint(key)):
                path.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Removes what killed processes left half written. The caller holds the claim on the study's own files."""
        finished = self.finished_keys()
        of_cells = (path for path in self.folder.glob("*/.*.partial") if path.name.split(".")[1] in finished)
        own = (path for name in ("study.json", "results.csv") for path in self.folder.glob(f".{name}.*.partial"))
        with writing(self.folder):
            for path in (*of_cells, *own):
                path.unlink(missing_ok=True)

    def fail(self, key: str, error: str, traceback: str | None = None) -> None:
        _write(self.folder / "failed" / f"{key}.json", {"error": error, "traceback": traceback})

    def retire(self, keys: list[str]) -> None:
        """Takes stale results out of the study without destroying them."""
        move_aside(self.folder / "cells", [f"{key}.json" for key in keys])
        move_aside(self.folder / "details", [f"{key}.json.gz" for key in keys])

    def is_of_earlier_release(self) -> bool:
        """Whether it holds results of an earlier format, whose keys name no cell of today."""
        manifest = _read(self.folder / "study.json")
        return manifest is not None and manifest["format_version"] < FORMAT_VERSION and bool(self.finished_keys())

    def retire_all(self) -> None:
        """Moves the study to `earlier/N`, where it still opens."""
        move_aside(self.folder, ["study.json", "results.csv", "cells", "details", "failed"])

    @contextmanager
    def claim(self, name: str, *, wait: bool = False) -> Iterator[bool]:
        """Whether this process got the lock. The system frees it if the process dies."""
        path = self.folder / "work" / f"{name}.lock"
        lock = filelock.FileLock(path)
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            with suppress(filelock.Timeout):
                lock.acquire(blocking=wait)
        try:
            yield lock.is_locked
        finally:
            lock.release()


def open_store(folder: str | os.PathLike[str]) -> Store:
    return Store(Path(os.path.expanduser(folder)))


def _write(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps(checksums.sealed({"format_version": FORMAT_VERSION, **content}), allow_nan=False).encode()
    write_atomically(path, gzip.compress(text, 1) if path.suffix == ".gz" else text)


def _read(path: Path) -> Record | None:
    """None for a file that is absent, or that something other than a study has damaged."""
    try:
        content = json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
        content = checksums.unsealed(content)
        version = int(content["format_version"])
    except (
        FileNotFoundError,
        NotADirectoryError,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    require_known_format(version, path)
    return content


def _is_whole(record: Record) -> bool:
    """The least that readers rely on, for a record that has no checksum."""
    if "result" not in record:
        return "validation" in record
    parts = {"config": dict, "versions": dict, "notes": list, "warnings": list}
    result = record["result"]
    whole = isinstance(result, dict) and all(isinstance(result.get(name), kind) for name, kind in parts.items())
    return whole and isinstance(result["config"].get("set"), dict)
