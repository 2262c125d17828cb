"""Runs commands, and writes each line of their output to one file as it comes. It is a plugin for pytest too."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# By exit status. The second is pytest's.
GOOD_ENDS = {0: "passed", 5: "no test selected"}


@dataclass
class Command:
    name: str
    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Report:
    """Adds to `file`, so that stages which were run one by one share it. Each command may take `seconds`."""

    file: Path
    seconds: float
    folder: Path
    environment: dict[str, str] = field(default_factory=dict)
    verdicts: list[tuple[str, str, float]] = field(default_factory=list)

    def run(self, command: Command) -> bool:
        self.write(f"==== {command.name}\n$ {shlex.join(command.words)}\n")
        started = time.monotonic()
        verdict = self._execute(command)
        self.verdicts.append((command.name, verdict, time.monotonic() - started))
        self.write(f"\n==== {command.name}: {verdict}\n")
        return verdict in GOOD_ENDS.values()

    @property
    def all_passed(self) -> bool:
        return all(verdict in GOOD_ENDS.values() for _, verdict, _ in self.verdicts)

    def summary(self) -> str:
        return "".join(f"{name:16}{seconds:5.0f} s  {verdict}\n" for name, verdict, seconds in self.verdicts)

    def write(self, text: str) -> None:
        with self.file.open("a", encoding="utf-8") as file:
            file.write(text)
        print(text, end="", flush=True)

    def _execute(self, command: Command) -> str:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | self.environment | command.environment
        output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        try:
            process = subprocess.Popen(command.words, cwd=self.folder, env=environment, process_group=0, **output)
        except FileNotFoundError:
            return "NOT INSTALLED"
        copier = threading.Thread(target=self._copy, args=[process.stdout])
        with process:
            copier.start()
            try:
                status = process.wait(self.seconds)
                return GOOD_ENDS.get(status, f"FAILED with status {status}")
            except subprocess.TimeoutExpired:
                return "OUT OF TIME"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Workers left on the GPU would disturb the timings.
                copier.join()

    def _copy(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)


def pytest_runtest_logreport(report: Any) -> None:
    """Pytest would tell why a test failed only at the end, which a stage that is stopped never reaches."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)
