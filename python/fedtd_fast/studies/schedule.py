"""Hands jobs to workers, and copes with workers that die and with other processes on the same folder."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from fedtd_fast.studies.jobs import Ending, Job
from fedtd_fast.studies.workers import Worker

DEATHS_ALLOWED = 2
PAUSE_SECONDS = 0.5
LOOKAHEAD = 16


class Queue:
    """Jobs by the set-up that they share, seed by seed, so that an unfinished study already fills its table.

    While one job computes a group's set-up, the rest of that group would only wait for it, so others go first.
    Within a seed, set-ups are begun as early as they can be, so that no worker is left waiting for the last one.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._groups: dict[str, deque[Job]] = {}
        self._warming, self._warm = set[str](), set[str]()
        for job in sorted(jobs, key=lambda job: job.cell.get("seed")):
            self.add(job)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, job: Job) -> None:
        self._groups.setdefault(job.cell.shared_work, deque()).append(job)

    def take(self) -> Job:
        free = itertools.islice((group for group in self._groups if group not in self._warming), LOOKAHEAD)
        group = min(free, key=self._urgency, default=next(iter(self._groups)))
        job = self._groups[group].popleft()
        if not self._groups[group]:
            del self._groups[group]
        if group not in self._warm:
            self._warming.add(group)
        return job

    def _urgency(self, group: str) -> tuple[int, bool]:
        return self._groups[group][0].cell.get("seed"), group in self._warm

    def returned(self, job: Job) -> None:
        self._warming.discard(job.cell.shared_work)
        self._warm.add(job.cell.shared_work)


def play_all(jobs: Sequence[Job], workers: Sequence[Worker], play: Callable[[Job], Ending]) -> Iterator[Ending]:
    """Yields once for each job, when it has finished or failed, here or in another process."""
    queue, idle, deaths = Queue(jobs), list(workers), Counter[str]()
    running: dict[Future[Ending], tuple[Job, Worker]] = {}
    elsewhere: list[Job] = []
    while queue or running or elsewhere:
        while queue and idle:
            job, worker = queue.take(), idle.pop()
            running[worker.submit(play, job)] = job, worker
        if elsewhere and idle:
            time.sleep(PAUSE_SECONDS)
            while elsewhere:
                queue.add(elsewhere.pop())
        for future in wait(running, 0 if queue and idle else None, FIRST_COMPLETED).done:
            job, worker = running.pop(future)
            idle.append(worker)
            queue.returned(job)
            if not isinstance(future.exception(), worker.deaths):
                if (outcome := future.result()) is Ending.TAKEN:
                    elsewhere.append(job)
                else:
                    yield outcome
            elif deaths[job.cell.key] < DEATHS_ALLOWED:
                deaths[job.cell.key] += 1
                queue.add(job)
            else:
                job.store.fail(
                    job.cell.key, f"its process died {DEATHS_ALLOWED + 1} times, perhaps for lack of memory."
                )
                yield Ending.FAILED
