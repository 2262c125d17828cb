"""Finds a dataset's files under the data root, which may be read-only, or downloads them to the cache."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fedtd_fast import cache
from fedtd_fast.config import Config
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import download

_offline = ContextVar("offline", default=False)
_found: ContextVar[list[Path] | None] = ContextVar("found", default=None)


@contextmanager
def offline() -> Iterator[None]:
    """Inside, a file that would be downloaded is an error that says so."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


@contextmanager
def being_read() -> Iterator[None]:
    """New downloads that are found inside count as good only if no file turns out to be unreadable."""
    token = _found.set(paths := list[Path]())
    try:
        yield
    except formats.Unreadable as error:
        if [path for path in paths if download.reject(path)]:
            raise formats.Unreadable(
                f"{error} The download was set aside, and the next run fetches it again."
            ) from error
        raise
    finally:
        _found.reset(token)
    for path in paths:
        download.accept(path)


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
    """The first of these relative paths that exists under the root, or else among the downloads, undamaged."""
    for path in dict.fromkeys(folder / name for folder in (root(config), downloads()) for name in names):
        if os.path.exists(path) and not download.is_damaged(path):
            return _noted(path)
    return None


def fetch(config: Config, folder: str, name: str, base_url: str) -> Path:
    """The file `folder/name`, downloaded from `base_url/name` if it is nowhere to be found."""
    if found := find(config, f"{folder}/{name}"):
        return found
    url, target = f"{base_url}/{name}", downloads() / folder / name
    state = f"{target} is damaged" if os.path.exists(target) else f"{root(config) / folder / name} does not exist"
    if _offline.get():
        raise InputError(f"{state}. A run would download {url}.")
    if os.path.exists(target):
        logging.getLogger(__name__).warning("%s.", state)
    try:
        download.download(url, target)
    except download.Failed as error:
        raise InputError(
            f"{state}, and downloading {url} failed ({error}). "
            "Put the file there, or name another folder with --data-root or FEDTD_DATA."
        ) from error
    return _noted(target)


def _noted(path: Path) -> Path:
    if (paths := _found.get()) is not None:
        paths.append(path)
    return path
