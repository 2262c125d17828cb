"""Where cells are played. This file imports nothing heavy, so a new process is set up before it loads torch."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol


class Worker(Protocol):
    """Runs one call at a time. A future that ends in one of `deaths` lost its process, and the worker may go on."""

    deaths: tuple[type[BaseException], ...]

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...

    def close(self) -> None:
        """Abandons any call in progress."""


class ThisProcess:
    deaths: tuple[type[BaseException], ...] = ()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments))
        return future

    def close(self) -> None:
        pass


class LocalProcess:
    """A process that lives from cell to cell. Each has a pool to itself, since one death breaks a whole pool."""

    deaths: tuple[type[BaseException], ...] = (BrokenProcessPool,)

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        try:
            return self._pool.submit(function, *arguments)
        except BrokenProcessPool:
            self.close()
            self._start()
            return self._pool.submit(function, *arguments)

    def close(self) -> None:
        self._lifeline.close()
        self._pool.shutdown(cancel_futures=True)

    def _start(self) -> None:
        # Forking a process that has used OpenMP or CUDA is not safe.
        context = multiprocessing.get_context("spawn")
        far_end, self._lifeline = context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(1, context, _set_up, (far_end, self._threads))


def _set_up(lifeline: Connection, threads: int) -> None:
    """Ctrl-C is the study's to handle. The process ends when the study's end of the pipe closes, even by SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)))

    def end_with_study() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(0)

    threading.Thread(target=end_with_study, daemon=True).start()
