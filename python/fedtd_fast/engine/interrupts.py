"""Ctrl-C between rounds, so that a run stops at a model that it can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Interrupts:
    """While `deferred`, the first Ctrl-C only sets `seen`.

    Any other also raises. Python swallows that in a finalizer, and `check` then raises it again.
    """

    seen: bool = False
    deferred: bool = False

    def check(self) -> None:
        if self.seen:
            raise KeyboardInterrupt

    def handle(self, *_: object) -> None:
        waits, self.seen = self.deferred and not self.seen, True
        if not waits:
            raise KeyboardInterrupt


@contextmanager
def watching() -> Iterator[Interrupts]:
    """A program's own handler stays in charge, and only the main thread may set one."""
    interrupts, is_main = Interrupts(), threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupts
        return
    signal.signal(signal.SIGINT, interrupts.handle)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
