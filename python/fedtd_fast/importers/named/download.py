"""One download, through pooch. Its SHA-256 is kept beside it, so that later damage is noticed.

The checksum is on trial until the file has been read: a server can send something else with status 200.
"""

import contextlib
import hashlib
import logging
from pathlib import Path
from typing import IO, Any

import filelock

from fedtd_fast import __version__, cache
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
    """`target` appears whole or not at all. Of several processes that want it, one fetches it while the others wait."""
    try:
        (locks := cache.directory() / "locks").mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(locks / f"{target.name}.lock"):
            if is_damaged(target):
                _set_aside(target)
            if not target.exists():
                logging.getLogger(__name__).warning("Downloading %s", url)
                _fetch(url, target)
    except (OSError, ValueError) as error:
        raise Failed(str(error)[:400]) from error


def is_damaged(path: Path) -> bool:
    """A file that we did not download has no checksum to differ from."""
    for record in (_on_trial(path), _record(path)):
        with contextlib.suppress(OSError):
            return record.read_bytes() != _sha256(path).encode() or bool(_impostor(path))
    return False


def accept(path: Path) -> None:
    """After the file has been read."""
    with contextlib.suppress(OSError):
        _on_trial(path).replace(_record(path))


def reject(path: Path) -> bool:
    """After reading has failed. A download that has never been read is set aside, so that it is fetched again."""
    with contextlib.suppress(OSError):
        if _on_trial(path).exists():
            _set_aside(path)
            return True
    return False


def _fetch(url: str, target: Path) -> None:
    import pooch
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    def receive(url: str, partial: str, source: Any) -> None:
        with open(partial, "wb") as file:
            meter = _Meter(file, progress)
            pooch.HTTPDownloader(meter, 2**16, timeout=TIMEOUT_SECONDS, headers=HEADERS)(url, meter, source)
        if what := _impostor(Path(partial)):
            raise ValueError(f"the server's reply is {what}")
        checksum = _sha256(Path(partial))
        if checksum == known.get(target.name, checksum):
            _on_trial(target).write_text(checksum)

    known = dict(line.split()[::-1] for line in KNOWN.read_text().splitlines())
    registry, urls = {target.name: known.get(target.name)}, {target.name: url}
    pooch.get_logger().setLevel(logging.WARNING)
    _record(target).unlink(missing_ok=True)
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        pooch.Pooch(target.parent, "", registry, urls, retry_if_failed=RETRIES).fetch(target.name, downloader=receive)


def _impostor(path: Path) -> str | None:
    return formats.stand_in(path) if path.stat().st_size else "empty"


def _set_aside(path: Path) -> None:
    path.replace(path.with_name(f"{path.name}.damaged"))
    for record in (_on_trial(path), _record(path)):
        record.unlink(missing_ok=True)


def _record(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _on_trial(path: Path) -> Path:
    return path.with_name(f".{path.name}.unread")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Meter:
    """Both the file and the progress bar that pooch is given. It holds the download to the limit on a file's size."""

    def __init__(self, file: IO[bytes], progress: Any) -> None:
        self._file, self._progress, self._task = file, progress, progress.add_task("", total=None)

    def _begin(self, total: int) -> None:
        self._progress.update(self._task, total=total or None)
        self._check(total)

    total = property(fset=_begin)

    def write(self, chunk: bytes) -> None:
        self._check(self._file.tell() + len(chunk))
        self._progress.advance(self._task, self._file.write(chunk))

    def _ignore(self, *_: int) -> None:
        """pooch tells a bar the size of chunk that it asked for, not the size that came."""

    update = reset = close = flush = _ignore

    def _check(self, size: int) -> None:
        if size > formats.MAX_BYTES:
            raise Failed(f"it is past the limit of {formats.MAX_BYTES // 2**30} GiB")
