"""A zip archive stands for what it holds. It is unpacked once, to a folder that lasts as long as the process."""

import atexit
import functools
import shutil
import tempfile
import zipfile
from pathlib import Path

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats

MAX_MEMBERS = 1_000_000


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpacked(path: Path) -> Path:
    """A folder with the archive's name."""
    with formats.reading(path):
        folder = _unpacked(path.absolute(), formats.stamp(path))
    formats.UNPACKED_FROM[folder] = path
    return folder


@functools.cache
def _unpacked(path: Path, stamp: object) -> Path:
    with zipfile.ZipFile(path) as archive:
        if len(archive.infolist()) > MAX_MEMBERS:
            raise InputError(f"it holds more than the limit of {MAX_MEMBERS:,} files.")
        if (size := formats.archive_size(archive)) > shutil.disk_usage(tempfile.gettempdir()).free / 2:
            raise InputError(f"it unpacks to {size:,} bytes, more than half of the room in {tempfile.gettempdir()}.")
        scratch = tempfile.mkdtemp(prefix="fedtd-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        (folder := Path(scratch, path.name)).mkdir()
        for member in archive.infolist():
            # Windows PowerShell writes backslashes. `extract` keeps every name inside the folder, and makes no links.
            member.filename = member.filename.replace("\\", "/")
            archive.extract(member, folder)
    return folder
