"""Reads arrays from files without running code from them, and without trusting the sizes that they declare."""

import contextlib
import csv
import gzip
import io
import math
import os
import pickle
import pickletools
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import scipy.sparse

from fedtd_fast import memory
from fedtd_fast.errors import InputError

# The most that one file, or one array in it, may hold when unpacked.
MAX_BYTES = 8 * 2**30
# NumPy's codes for kinds of arrays.
NUMBERS, TEXTS, OBJECTS = "biuf", "US", "O"

# Each temporary folder, with the archive that it holds.
UNPACKED_FROM: dict[PurePath, PurePath] = {}

_STAND_INS: dict[tuple[bytes, ...], str] = {
    (b"version https://git-lfs",): "a Git LFS pointer, and not the data, which `git lfs pull` fetches",
    (b"/annex/objects/",): "a git-annex pointer, and not the data, which `git annex get` fetches",
    (b"<!doctype html", b"<html", b"<head"): "a web page in HTML, and not the data",
}
_PICKLED_TYPES = {
    *("numpy.ndarray", "numpy.dtype", "numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"),
    *("scipy.sparse.csr.csr_matrix", "scipy.sparse._csr.csr_matrix", "scipy.sparse._csr.csr_array"),
    *("scipy.sparse.csc.csc_matrix", "scipy.sparse._csc.csc_matrix", "scipy.sparse._csc.csc_array"),
    *("__builtin__.list", "builtins.list"),
}
_DAMAGE = (
    *(OSError, EOFError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError),
    *(SyntaxError, csv.Error, struct.error, AssertionError),
    *(pickle.UnpicklingError, tarfile.TarError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class Unreadable(InputError):
    """Already names a file, so the `reading` of the folder or archive around that file lets it pass."""


def unreadable(path: PurePath, cause: str) -> InputError:
    return Unreadable(f"cannot read {shown(path)}: {cause}")


def shown(path: PurePath) -> PurePath:
    """The path as the user knows it, through the archive that it was unpacked from."""
    folder = next((folder for folder in (path, *path.parents) if folder in UNPACKED_FROM), None)
    return path if folder is None else shown(UNPACKED_FROM[folder] / path.relative_to(folder))


def stand_in(path: PurePath) -> str | None:
    """What a file is, if it has only come in the place of the data."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        start = file.read(200).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    return next((what for signs, what in _STAND_INS.items() if start.startswith(signs)), None)


@contextlib.contextmanager
def reading(path: PurePath) -> Iterator[None]:
    """Turns whatever a truncated or wrong file makes a parser raise into an error that names the file."""
    try:
        if what := stand_in(path):
            raise InputError(f"it is {what}.")
        yield
    except Unreadable:
        raise
    except InputError as error:
        raise unreadable(path, str(error)) from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise unreadable(path, f"{error.strerror}.") from error
    except MemoryError as error:
        raise unreadable(path, "it does not fit in the memory that this process may use.") from error
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        raise unreadable(path, f"it is truncated or not in the expected format ({cause}).") from error


def check_size(size: int, limit: int | None = None) -> None:
    if size > (limit := limit or MAX_BYTES):
        shown = f"{limit // 2**30} GiB" if limit >= 2**30 else f"{limit // 2**20} MiB"
        raise InputError(f"it declares {size:,} bytes, past the limit of {shown}.")


def require_memory(size: int) -> None:
    if size > memory.budget():
        raise InputError(
            f"reading it needs {size / 1e6:,.0f} MB or more, but {memory.budget() / 1e6:,.0f} MB, half of the free "
            "memory, is the limit. Raise memory_budget, or use a part of the data."
        )


def stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file does."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def archive_size(archive: zipfile.ZipFile, limit: int | None = None) -> int:
    """What it unpacks to, within the limit. `zipfile` gives no more of a member than it declares."""
    for member in archive.infolist():
        # Python unpacks a piece of any other kind whole, however large it turns out.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise InputError(f"{member.filename[:80]!r} in it is encrypted, or not packed by deflate. Unpack it first.")
    check_size(size := sum(member.file_size for member in archive.infolist()), limit)
    return size


def read_bytes(path: Path) -> bytes:
    check_size(path.stat().st_size)
    return path.read_bytes()


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def unpacked_size(path: Path, limit: int | None = None, *, stop_at: int | None = None) -> int:
    """Within the limit. A gzip file is measured by unpacking it, to just past `stop_at`, and none of it is kept."""
    size = path.stat().st_size
    if is_gzip(path):
        size, most = 0, min(limit or MAX_BYTES, stop_at or MAX_BYTES)
        with gzip.open(path) as file:
            while size <= most and (block := file.read(2**20)):
                size += len(block)
    check_size(size, limit)
    return size


def read_array(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, *, fortran: bool = False, kinds: str = NUMBERS
) -> np.ndarray:
    """The rest of the file. Memory grows with the bytes that are there, whatever the header says."""
    if dtype.kind not in kinds:
        raise InputError(f"it holds an array of {dtype}, where numbers were expected.")
    check_size(size := math.prod(shape) * dtype.itemsize)
    data = bytearray()
    while len(data) <= size and (block := file.read(2**20)):
        data += block
    if len(data) != size:
        found = "more" if len(data) > size else f"only {len(data):,}: it is truncated"
        raise InputError(f"it declares {size:,} bytes of data, but holds {found}.")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return _npy(file, NUMBERS)


def _npy(file: IO[bytes], kinds: str) -> Any:
    """Unlike `np.load`, checks the header before it allocates."""
    shape, fortran, dtype = _npy_header(file)
    if dtype.kind == OBJECTS and OBJECTS in kinds:
        return _pickled_objects(unpickle(file.read()))
    return read_array(file, shape, dtype, fortran=fortran, kinds=kinds)


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)


def _pickled_objects(recorded: Any) -> Any:
    """What `numpy.savez` makes of a sparse matrix, or of a pandas column of texts."""
    shape, items = recorded.state[1], recorded.state[4]
    if len(items) == 1 and (layout := type(items[0]).__name__[:3]) in ("csr", "csc"):
        parts = (pickled_array(items[0].state[name]) for name in ("data", "indices", "indptr"))
        return checked_sparse(layout, *parts, items[0].state["_shape"])
    if not all(isinstance(item, str | int | float | None) for item in items):
        raise InputError("it holds pickled objects, of which only texts, numbers and CSR or CSC matrices are read.")
    if not any(isinstance(item, str) for item in items):
        return np.array(items, float).reshape(shape)
    texts = ["" if item is None or item != item else str(item) for item in items]
    require_memory(4 * len(texts) * max(map(len, texts)))
    return np.array(texts).reshape(shape)


class Npz(zipfile.ZipFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        archive_size(self, 4 * MAX_BYTES)

    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self.namelist()]

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self.namelist()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._array(name, NUMBERS)

    def shape(self, name: str) -> tuple[int, ...]:
        with self.open(f"{name}.npy") as file:
            return _npy_header(file)[0]

    def texts(self, name: str) -> np.ndarray:
        """An array that may hold texts as well as numbers."""
        return self._array(name, NUMBERS + TEXTS)

    def value(self, name: str) -> Any:
        """As `texts`, or a sparse matrix that was pickled."""
        return self._array(name, NUMBERS + TEXTS + OBJECTS)

    def _array(self, name: str, kinds: str) -> Any:
        if name not in self:
            raise InputError(f"it has no array named {name!r}.")
        check_size(size := self.getinfo(f"{name}.npy").file_size)
        require_memory(size)
        with self.open(f"{name}.npy") as file:
            return _npy(file, kinds)


def files_in(path: Path, wanted: Callable[[PurePath], bool]) -> Iterator[tuple[PurePath, bytes]]:
    """The wanted files of a folder or a `.tar.gz`, by relative path, in no fixed order. Nothing is unpacked to disk."""
    if path.is_dir():
        for file in path.rglob("*"):
            if wanted(name := file.relative_to(path)):
                yield name, read_bytes(file)
        return
    with tarfile.open(path, "r:gz") as archive:
        for member in archive:
            check_size(member.offset_data + member.size)
            if member.isfile() and wanted(PurePath(member.name)) and (content := archive.extractfile(member)):
                yield PurePath(member.name), content.read()


def checked_csr(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: Any) -> scipy.sparse.csr_array:
    """SciPy's native code trusts the indices of a matrix, so those from a file are checked first."""
    rows, columns = map(int, shape)
    if indices.dtype.kind not in "iu" or indptr.dtype.kind not in "iu" or indptr.shape != (rows + 1,):
        raise InputError(f"a sparse matrix of {rows:,} rows needs integer indices and {rows + 1:,} offsets.")
    if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise InputError("the offsets of a sparse matrix must rise from 0 to its number of entries.")
    if len(outside := indices[(indices < 0) | (indices >= columns)]):
        raise InputError(f"the index {outside[0]} is out of range for a sparse matrix of {columns:,} columns.")
    return scipy.sparse.csr_array((data, indices, indptr), shape=(rows, columns))


def checked_sparse(layout: str, *parts: Any) -> Any:
    """From the arguments of `checked_csr`, by rows or by columns."""
    data, indices, indptr, shape = parts
    if layout not in ("csr", "csc"):
        raise InputError(f"a sparse matrix must be CSR or CSC, but is {layout[:20]!r}.")
    matrix = checked_csr(data, indices, indptr, shape if layout == "csr" else shape[::-1])
    return matrix if layout == "csr" else matrix.T


class _Recorded:
    """Stands in for a class that a pickle names. It only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}"
        if wanted == "collections.defaultdict":
            return lambda _: {}
        if wanted not in _PICKLED_TYPES:
            raise InputError(f"it is pickled and asks for {wanted[:80]!r}, but may hold only arrays.")
        # A pickle can set attributes on what it is handed, so it gets a class of its own.
        return type(name, (_Recorded,), {})


def unpickle(data: bytes) -> Any:
    """Plain containers and numbers. Pass its arrays to `pickled_array` or `pickled_csr`."""
    check_pickle(data)
    return _Unpickler(io.BytesIO(data), encoding="latin1").load()


def check_pickle(data: bytes) -> None:
    """Fails on a length that the data do not back, for which an unpickler would allocate."""
    for operation, argument, _ in pickletools.genops(data):
        if operation.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(data):
            raise InputError("it is a pickle that declares more than it holds.")


def pickled_array(recorded: Any) -> np.ndarray:
    _, shape, kind, fortran, data = recorded.state
    dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
    # Python 2 wrote bytes as text.
    raw = data.encode("latin1") if isinstance(data, str) else data
    return read_array(io.BytesIO(raw), tuple(map(int, shape)), dtype, fortran=fortran)


def pickled_csr(recorded: Any) -> scipy.sparse.csr_array:
    data, indices, indptr = (pickled_array(recorded.state[name]) for name in ("data", "indices", "indptr"))
    return checked_csr(data, indices, indptr, recorded.state["_shape"])
