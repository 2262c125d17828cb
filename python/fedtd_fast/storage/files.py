"""Writing files so that a crash or a full disk leaves them whole, and reading the user's TOML."""

import itertools
import os
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedtd_fast.errors import InputError


class WriteError(InputError):
    """The disk is full, or the folder is not ours to write."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}.") from error


def writable_folder(name: str | os.PathLike[str]) -> Path:
    """Makes the folder and tries it, so that a bad one is found before the work and not after."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise InputError(f"out must name a folder, but got {name!r}.")
    folder = Path(os.path.expanduser(name))
    with writing(folder):
        if folder.is_file():
            raise InputError(f"out must name a folder, but {folder} is a file.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"\n")
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves the old file or the whole new one, whenever the process dies or the disk fills."""
    # Machines that share a folder can share a process number.
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def move_aside(folder: Path, names: Iterable[str]) -> None:
    """Moves those of the files that exist to `earlier/1`, `earlier/2` and so on."""
    with writing(folder):
        if present := [name for name in names if (folder / name).exists()]:
            places = (folder / "earlier" / str(number) for number in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for name in present:
                (folder / name).rename(place / name)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it again as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, Windows paths need single ones, "
            "and settings such as attack.target go under [set]."
        ) from error
