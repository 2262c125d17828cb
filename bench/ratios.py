"""Speed as ratios: ours and its peers take turns in one process, so the machine's drift slows both."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

from fedtd_fast import threads

TURNS = range(2, 8)
TURN_SECONDS = 0.1
RACE_SECONDS = 2.0
# A ratio below this part of the saved one has regressed, if it stays there when measured again.
TOLERATED = 0.8
ATTEMPTS = 3
# More than any GPU's L2 cache.
CACHE_BYTES = 2**28


@dataclass
class Peer:
    """`scale` multiplies the time of a peer that does only part of the work. `goal` is the ratio to reach.

    `groups` names the geometric means that the ratio counts towards. `threads` and `check` override the race's.
    """

    call: Callable[[], Any]
    scale: float = 1.0
    goal: float | None = None
    groups: tuple[str, ...] = ()
    threads: int | None = None
    check: Callable[[Any, Any], object] | None = None


@dataclass
class Timing:
    """The best time of each turn, and what the last call returned."""

    turns: list[float] = field(default_factory=list)
    result: Any = None


def take_turns(
    contenders: list[Peer], count: int, clock: Callable[[], float] = time.perf_counter, turns: range = TURNS
) -> list[Timing]:
    timings, started = [Timing() for _ in contenders], clock()
    for turn in range(turns.stop):
        if turn >= turns.start and clock() - started > RACE_SECONDS:
            break
        for contender, timing in zip(contenders, timings, strict=True):
            with all_threads(contender.threads or count):
                calls, turn_started = [], clock()
                while not calls or clock() - turn_started < TURN_SECONDS:
                    timing.result = None  # Freed outside the timed part.
                    timing.result, seconds = _timed(contender.call, clock)
                    calls.append(seconds)
            timing.turns.append(min(calls) * contender.scale)
    return timings


def compare(ours: Timing, theirs: Timing) -> dict[str, float]:
    """Noise only ever adds time, so `ratio` compares the best calls. `typical` is the median over the turns."""
    by_turn = [peer / own for own, peer in zip(ours.turns, theirs.turns, strict=True)]
    best, peer_best = min(ours.turns), min(theirs.turns)
    return {"ours": best, "theirs": peer_best, "ratio": peer_best / best, "typical": statistics.median(by_turn)}


def has_regressed(now: Mapping[str, float], saved: Mapping[str, float]) -> bool:
    """Both estimates must have fallen, so that one lucky or unlucky turn, then or now, decides nothing."""
    return max(now["ratio"], now["typical"]) < TOLERATED * min(saved["ratio"], saved["typical"])


def saved_ratios(path: Path) -> dict[str, dict[str, Any]]:
    """The ratios by benchmark and peer in a pytest-benchmark file. In a folder, each benchmark's latest."""
    runs = [json.loads(file.read_text()) for file in ([path] if path.is_file() else path.rglob("*.json"))]
    entries = (entry for run in sorted(runs, key=lambda run: run["datetime"]) for entry in run["benchmarks"])
    return {entry["fullname"]: entry["extra_info"]["ratios"] for entry in entries if "ratios" in entry["extra_info"]}


@contextmanager
def all_threads(count: int) -> Iterator[None]:
    """Gives one thread count to torch, our kernels, every BLAS and OpenMP runtime, and numba if it is loaded."""
    with ExitStack() as stack:
        stack.enter_context(threads.limited_to(count))
        stack.enter_context(threadpoolctl.threadpool_limits(count))
        if numba := sys.modules.get("numba"):
            stack.callback(numba.set_num_threads, numba.get_num_threads())
            numba.set_num_threads(count)
        yield


def _timed(call: Callable[[], Any], clock: Callable[[], float]) -> tuple[Any, float]:
    """Once a GPU is in use, by its own events and from a cold cache. They also count its waits for the host."""
    if not torch.cuda.is_initialized():
        before = clock()
        return call(), clock() - before
    torch.zeros(CACHE_BYTES, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    result = call()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end) / 1000
