"""One download, through pooch. Its SHA-256 is kept beside it, so that later damage is noticed."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from fedtd_fast import __version__
from fedtd_fast.importers import formats

TIMEOUT_SECONDS = 30
RETRIES = 2
# A name and a SHA-256 on each line, for the published files of which we have had the very bytes.
KNOWN = Path(__file__).with_name("downloads.sha256")
# A server that compresses in transit would have a .gz file unpacked on arrival.
HEADERS = {"User-Agent": f"fedtd-fast/{__version__}", "Accept-Encoding": "identity"}


class Failed(Exception):
    """Not a ValueError, after which pooch would try again."""


def download(url: str, target: Path) -> None:
    """`target` appears whole or not at all."""
    import pooch
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    known = dict(line.split()[::-1] for line in KNOWN.read_text().splitlines())
    registry, urls = {target.name: known.get(target.name)}, {target.name: url}
    source = pooch.Pooch(target.parent, "", registry, urls, retry_if_failed=RETRIES)
    pooch.get_logger().setLevel(logging.WARNING)
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        getter = pooch.HTTPDownloader(_Meter(progress), 2**16, timeout=TIMEOUT_SECONDS, headers=HEADERS)
        try:
            if is_damaged(target):
                target.replace(target.with_name(f"{target.name}.damaged"))
            # Should the next steps be cut short, the file must not meet the checksum of an earlier one.
            _record(target).unlink(missing_ok=True)
            source.fetch(target.name, downloader=getter)
            partial = _record(target).with_suffix(f".{os.urandom(6).hex()}")
            partial.write_text(_sha256(target))
            partial.replace(_record(target))
        except (OSError, ValueError) as error:
            raise Failed(str(error)[:400]) from error


def is_damaged(path: Path) -> bool:
    """A file that we did not download, or that the first release did, has no checksum to differ from."""
    try:
        return _record(path).read_bytes() != _sha256(path).encode()
    except OSError:
        return False


def _record(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Meter:
    """What pooch takes for a progress bar. It also holds the download to the limit on a file's size."""

    def __init__(self, progress: Any) -> None:
        self._progress, self._task, self._received = progress, progress.add_task("", total=None), 0

    def _begin(self, total: int) -> None:
        self._received = 0
        self._progress.reset(self._task, total=total or None)
        self._check(total)

    total = property(fset=_begin)

    def update(self, count: int) -> None:
        self._received += count
        self._progress.advance(self._task, count)
        self._check(self._received)

    def reset(self) -> None:
        self._received = 0

    def close(self) -> None: ...

    def _check(self, size: int) -> None:
        if size > formats.MAX_BYTES:
            raise Failed(f"it is past the limit of {formats.MAX_BYTES // 2**30} GiB")
