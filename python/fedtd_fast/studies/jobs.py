"""Plays one cell, in whichever process it is given to, from its checkpoint if it has one."""

import contextlib
import json
import logging
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from fedtd_fast.importers import last_read
from fedtd_fast.storage import checksums
from fedtd_fast.storage.files import WriteError, write_atomically
from fedtd_fast.storage.migrations import FORMAT_VERSION
from fedtd_fast.studies.cells import Cell, Planner
from fedtd_fast.studies.freshness import code_version
from fedtd_fast.studies.store import Record, Store
from fedtd_fast.studies.twins import from_twin

# Checkpoints are spaced so that writing them takes at most this part of a run.
CHECKPOINT_SHARE = 0.05
BULKY = ("history", "attackers")


class Ending(Enum):
    FINISHED = "finished"
    FAILED = "failed"
    TAKEN = "another process is playing it"


@dataclass(frozen=True)
class Job:
    """`machine` holds the threads, memory and data folder to use where the cell names none.

    Jobs of one `occasion` come from one command, and may share the data that a worker has read.
    """

    cell: Cell
    store: Store
    machine: dict[str, Any]
    checkpoint_seconds: float
    code: str
    occasion: str = ""

    @property
    def config(self) -> Config:
        return Config.from_options(self.machine | self.cell.options)


def play(job: Job, build: Callable[[Config], Federation] = Federation) -> Ending:
    """Records a failure of the cell. A failure to write is raised, since no other cell would fare better."""
    store, key = job.store, job.cell.key
    if not store.folder.is_dir():
        raise InputError(f"a worker cannot see {store.folder}. On a cluster, the folder must be a shared one.")
    with store.claim(key) as mine, contextlib.redirect_stdout(sys.stderr):
        if not mine:
            return Ending.TAKEN
        if store.record(key) is not None:
            return Ending.FINISHED
        try:
            store.finish(key, *_train(job, build))
        except WriteError:
            raise
        except InputError as error:
            store.fail(key, str(error))
            return Ending.FAILED
        except Exception as error:
            store.fail(key, f"{type(error).__name__}: {error}", traceback.format_exc())
            return Ending.FAILED
        return Ending.FINISHED


def _train(job: Job, build: Callable[[Config], Federation]) -> tuple[Record, Record | None]:
    if job.code != code_version():
        raise InputError(f"this worker has the code {code_version()}, but the study was started with {job.code}.")
    if Planner().cell(job.cell.options, {}, trial=job.cell.trial).key != job.cell.key:
        raise InputError("the code of its attack, defense or model has changed since the study was started.")
    with last_read.shared_within(job.occasion):
        federation = build(job.config)
    origin, path = {"code": job.code, "data": federation.fingerprint}, job.store.checkpoint(job.cell.key)
    if known := from_twin(job.cell, federation, job.store, origin):
        return known
    _resume(federation, path, origin)
    record = origin | {"resumed_after": len(federation.history)}
    due = time.monotonic() + job.checkpoint_seconds
    while not federation.finished:
        federation.step()
        if (now := time.monotonic()) >= due and not federation.finished:
            _save_checkpoint(federation, path, origin)
            spacing = (time.monotonic() - now) / CHECKPOINT_SHARE
            due = now + max(job.checkpoint_seconds, spacing) if job.checkpoint_seconds else now
    if job.cell.trial:
        return record | {"validation": federation.validate()}, None

    result = federation.result()
    # The default budget follows the free memory of the moment.
    result.config["memory_budget"] = job.cell.get("memory_budget")
    result.versions["code"] = job.code
    summary = {name: value for name, value in result.items() if name not in (*BULKY, "controls", "success", "verdict")}
    details = {name: result[name] for name in BULKY} | {"label_counts": federation.task.label_counts().tolist()}
    return record | {"result": summary}, details


def _save_checkpoint(federation: Federation, path: Path, origin: Record) -> None:
    record = {"format_version": FORMAT_VERSION, "origin": origin, "history": federation.history}
    described = bytearray(json.dumps(record).encode())
    tensors = federation.state() | {"described": torch.frombuffer(described, dtype=torch.uint8)}
    write_atomically(path, checksums.encode_tensors(tensors))


def _resume(federation: Federation, path: Path, origin: Record) -> None:
    """A checkpoint that is damaged, or of other code or data, is ignored."""
    try:
        state, _ = checksums.read_tensors(path)
        described = json.loads(state.pop("described").numpy().tobytes())
    except OSError:
        return
    except (KeyError, ValueError) as error:
        logging.getLogger(__name__).warning("The checkpoint %s is damaged (%s), so its cell starts again.", path, error)
        return
    if described["origin"] == origin:
        federation.restore(state, described["history"])
