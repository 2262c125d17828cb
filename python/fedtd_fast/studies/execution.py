"""How a study uses the machine or the cluster. None of this changes which results it holds."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from pydantic import ByteSize, Field

from fedtd_fast import memory
from fedtd_fast.config import MAX_THREADS, Config, share_of
from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import federate, reader_of
from fedtd_fast.importers.named import locations
from fedtd_fast.ops.devices import choose_device, is_small_graph_job
from fedtd_fast.settings import NonNegative, canonical
from fedtd_fast.studies import jobs, ray_cluster
from fedtd_fast.studies.cells import Cell
from fedtd_fast.studies.freshness import OtherCode
from fedtd_fast.studies.workers import LocalProcess, ThisProcess, Worker

MAX_WORKERS = 10_000
# By default no more workers start than have this much free memory each.
WORKER_MEMORY = 2 * 2**30


@dataclass(frozen=True)
class WorkerPool:
    """`machine` holds the options that suit its workers, and `play` is what they run."""

    workers: list[Worker]
    machine: dict[str, Any]
    play: Callable[[jobs.Job], jobs.Ending] = jobs.play


@dataclass
class Execution:
    executor: Literal["local", "ray"] = "local"
    workers: Annotated[int, Field(ge=0, le=MAX_WORKERS)] | None = None
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] = 1
    memory_budget: Annotated[ByteSize, Field(gt=0)] | None = None
    data_root: Path | None = None
    checkpoint_every: NonNegative = 30.0
    other_code: OtherCode = None
    address: str | None = None
    shards: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None

    def __post_init__(self) -> None:
        if self.executor != "ray" and (self.address or self.shards):
            raise InputError("address and shards belong to Ray: add `--executor ray`.")
        if self.data_root and not self.address:
            locations.root(Config(data_root=str(self.data_root)))

    @property
    def machine(self) -> dict[str, Any]:
        return {"threads": self.threads, "memory_budget": self.memory_budget, "data_root": self.data_root}

    def local_workers(self, cells: list[Cell]) -> int:
        """One per core that memory allows, or one if the cells share a GPU."""
        if any(cell.needs_this_process for cell in cells):
            return 0
        if self.workers is not None:
            return min(self.workers, len(cells))
        if _on_gpu(cells, self.machine):
            return 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = max((cell.get("threads") or self.threads for cell in cells), default=1)
        return max(1, min(cores // threads, psutil.virtual_memory().available // WORKER_MEMORY, len(cells)))

    @contextmanager
    def pool(self, cells: list[Cell]) -> Iterator[WorkerPool]:
        with ExitStack() as stack:
            pool = self._ray_pool(cells, stack) if self.executor == "ray" else self._local_pool(cells)
            for worker in pool.workers:
                stack.callback(worker.close)
            yield pool

    def _local_pool(self, cells: list[Cell]) -> WorkerPool:
        count = self.local_workers(cells)
        workers: list[Worker] = [LocalProcess(self.threads) for _ in range(count)] or [ThisProcess()]
        if self.memory_budget or count < 2:
            return WorkerPool(workers, self.machine)
        share = memory.default_budget(choose_device("cuda" if _on_gpu(cells, self.machine) else "cpu")[0]) // count
        return WorkerPool(workers, self.machine | {"memory_budget": share})

    def _ray_pool(self, cells: list[Cell], stack: ExitStack) -> WorkerPool:
        if any(cell.needs_this_process for cell in cells):
            raise InputError(
                "Ray's workers need classes that are defined at the top level of a file, and objects whose only "
                "changes are settings of plain values."
            )
        gpus = any(cell.get("device") != "cpu" for cell in cells) if self.address else _on_gpu(cells, self.machine)
        local = self.shards or self.local_workers(cells) or 1
        cluster = stack.enter_context(ray_cluster.cluster(self.address, local, self.threads, gpus=gpus))
        budget = self.memory_budget or int(memory.SHARE_OF_FREE_MEMORY * cluster.memory)
        if self.shards:
            from fedtd_fast.studies.ray_shards import Shards

            shards = stack.enter_context(closing(Shards(cluster, self.shards, budget)))
            return WorkerPool([ThisProcess()], self.machine, functools.partial(jobs.play, build=shards.federation))
        workers: list[Worker] = [ray_cluster.RayWorker(cluster) for _ in range(self.workers or cluster.slots)]
        on_gpus = cluster.resources["num_gpus"]
        return WorkerPool(workers, self.machine if on_gpus else self.machine | {"memory_budget": budget})


def _on_gpu(cells: list[Cell], machine: dict[str, Any]) -> bool:
    """Under `auto` that depends on the size of the data, which are read only where there is a GPU."""
    on_gpu = {name for name in {cell.get("device") for cell in cells} if choose_device(name)[0].type == "cuda"}
    if on_gpu != {"auto"}:
        return bool(on_gpu)
    sizes = {_size(cell): cell for cell in cells if cell.get("device") == "auto"}
    return not all(_is_small(Config.from_options(machine | cell.options)) for cell in sizes.values())


def _size(cell: Cell) -> str:
    data = {name: value for name, value in cell.options.items() if name.startswith("data")}
    return canonical([data, cell.get("clients"), cell.get("participation")])


def _is_small(config: Config) -> bool:
    try:
        data = federate(config) if reader_of(config.dataset).kind in ("graph", "whole-graph") else None
    except InputError:
        return True  # Its cells will fail, and say why.
    participants = share_of(config.clients, config.participation)
    return isinstance(data, GraphFederation) and is_small_graph_job(
        data.clients.graph, data.clients.features, participants
    )
