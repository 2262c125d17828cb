"""Finds a dataset's files under the data root, which may be read-only, or downloads them to the cache."""

import http.client
import logging
import os
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fedtd_fast import cache
from fedtd_fast.config import Config
from fedtd_fast.data.formats import MAX_BYTES, check_size
from fedtd_fast.errors import InputError

TIMEOUT_SECONDS = 30

_offline = ContextVar("offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Inside, a file that would be downloaded is an error that says so."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


def downloads() -> Path:
    return cache.directory() / "datasets"


def root(config: Config) -> Path:
    given = config.data_root or os.environ.get("FEDTD_DATA")
    if not given:
        return downloads()
    if not os.path.isdir(folder := os.path.expanduser(given)):
        raise InputError(f"the data root {given!r} is not a folder.")
    return Path(folder)


def find(config: Config, *names: str) -> Path | None:
    """The first of these relative paths that exists under the root, or else among the downloads."""
    paths = (folder / name for folder in (root(config), downloads()) for name in names)
    return next(filter(os.path.exists, paths), None)


def fetch(config: Config, folder: str, name: str, base_url: str) -> Path:
    """The file `folder/name`, downloaded from `base_url/name` if it is nowhere to be found."""
    if found := find(config, f"{folder}/{name}"):
        return found
    url, target = f"{base_url}/{name}", downloads() / folder / name
    if _offline.get():
        raise InputError(f"{root(config) / folder / name} does not exist. A run would download {url}.")
    logging.getLogger(__name__).warning("Downloading %s", url)
    try:
        _download(url, target)
    except (OSError, http.client.HTTPException, InputError) as error:
        raise InputError(
            f"{root(config) / folder / name} does not exist, and downloading {url} failed ({error}). "
            "Put the file there, or name another folder with --data-root or FEDTD_DATA."
        ) from error
    return target


def _download(url: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        partial = Path(scratch, target.name)
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, partial.open("wb") as file:
            declared = response.length or 0
            check_size(declared)
            while file.tell() <= MAX_BYTES and (block := response.read(2**20)):
                file.write(block)
            check_size(file.tell())
            if file.tell() < declared:
                raise OSError(f"it ended after {file.tell():,} of {declared:,} bytes")
        partial.replace(target)
