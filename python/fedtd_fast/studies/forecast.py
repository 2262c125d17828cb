"""What a study would do: its cells, the data that it lacks, and a rough time. Nothing is downloaded or saved."""

import os
import statistics
import time
from collections.abc import Callable, Hashable
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from typing import Any

from fedtd_fast import settings
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import reader_of
from fedtd_fast.importers.named import locations
from fedtd_fast.settings import canonical
from fedtd_fast.studies.cells import Cell
from fedtd_fast.studies.definition import Definition, Options
from fedtd_fast.studies.execution import Execution
from fedtd_fast.studies.freshness import refuse_earlier_release, stale_cells
from fedtd_fast.studies.runner import Plan
from fedtd_fast.studies.store import open_store
from fedtd_fast.studies.workers import LocalProcess

PROBE_SECONDS = 20.0
WARM_UP = "train.warmup_rounds"
SIZE_OPTIONS = ("dataset", "clients", "participation", "model", "local_epochs", "engine")


def forecast(definition: Definition, out: str | os.PathLike[str] | None, **execution: Any) -> dict[str, Any]:
    how, plan = settings.build(Execution, execution), Plan(definition)
    store = None if out is None else open_store(out)
    if store:
        refuse_earlier_release(store, how.other_code)
    reported = plan.decided(store)[0] if store else plan.cells
    cells = plan.trials + reported
    with locations.offline():
        missing = _missing_data(cells, how.machine)
        present = [cell for cell in cells if _source(cell) not in missing]
        stale = stale_cells(present, store, how.machine, how.other_code or "keep") if store else []
    finished = store.finished_keys() - {cell.key for cell in stale} if store else set()
    pending = [cell for cell in present if cell.key not in finished]
    workers = max(1, how.local_workers(pending))
    seconds, lower_bound = _estimate(pending, how)

    def state(cell: Cell) -> str:
        return "finished" if cell.key in finished else "no data" if _source(cell) in missing else "to run"

    return {
        "name": definition.name,
        "description": definition.description,
        "cells": [
            {"axes": cell.axes, "options": cell.options, "trial": cell.trial, "state": state(cell)} for cell in cells
        ],
        "missing_data": {cell.get("dataset"): missing[_source(cell)] for cell in cells if _source(cell) in missing},
        "workers": workers,
        "seconds": None if seconds is None else seconds / workers,
        "lower_bound": lower_bound,
    }


def _source(cell: Cell) -> str:
    return canonical({name: value for name, value in cell.options.items() if name.startswith("data")})


def _size(cell: Cell) -> str:
    return canonical([_source(cell), *map(cell.get, SIZE_OPTIONS)])


def _firsts(cells: list[Cell], key: Callable[[Cell], Hashable]) -> list[Cell]:
    firsts: dict[Hashable, Cell] = {}
    for cell in cells:
        firsts.setdefault(key(cell), cell)
    return list(firsts.values())


def _missing_data(cells: list[Cell], machine: Options) -> dict[str, str]:
    missing = {}
    for cell in _firsts(cells, _source):
        config = Config.from_options(machine | cell.options)
        try:
            if config.dataset != "synthetic":
                settings.build(reader_of(config.dataset), config.section("data"), "data").read(config)
        except InputError as error:
            missing[_source(cell)] = str(error)
    return missing


def _estimate(cells: list[Cell], how: Execution) -> tuple[float | None, bool]:
    """A round's time is taken as a factor for the size of the federation times a factor for the defense.

    Each is measured once, as far as `PROBE_SECONDS` reach, and the others are guessed from those.
    """
    if not cells:
        return 0.0, False
    sizes = _firsts(cells, _size)
    defenses = _firsts([cell for cell in cells if _size(cell) == _size(sizes[0])], lambda cell: cell.get("defense"))
    measured, complete = _probe(_firsts(sizes + defenses, lambda cell: cell.key), how)
    by_size = {_size(cell): measured[cell.key] for cell in sizes if cell.key in measured}
    if not by_size:
        return None, not complete
    timed = {cell.get("defense"): measured[cell.key] for cell in defenses if cell.key in measured}
    usual, usual_factor = statistics.fmean(by_size.values()), statistics.fmean(timed.values() or [1])
    reference = {_size(cell): timed.get(cell.get("defense"), usual_factor) for cell in sizes}

    def round_seconds(cell: Cell) -> float:
        return by_size.get(_size(cell), usual) * timed.get(cell.get("defense"), usual_factor) / reference[_size(cell)]

    rounds = sum(cell.get("rounds") * round_seconds(cell) for cell in cells)
    warm_ups = (
        int(cell.get(WARM_UP) or 0) * by_size.get(_size(cell), usual)
        for cell in _firsts(cells, lambda cell: cell.shared_work)
    )
    return rounds + sum(warm_ups), not complete


def _probe(cells: list[Cell], how: Execution) -> tuple[dict[str, float], bool]:
    """Seconds per round by cell, and whether time sufficed. A process can be left in the middle of a slow round."""
    measured: dict[str, float] = {}
    with closing(LocalProcess(how.threads)) as worker:
        worker.submit(_round_seconds, None).result()
        deadline = time.monotonic() + PROBE_SECONDS
        for cell in cells:
            started = time.monotonic()
            try:
                seconds = worker.submit(_round_seconds, how.machine | cell.options).result(deadline - started)
            except TimeoutError:
                return measured or {cell.key: time.monotonic() - started}, False
            except (InputError, BrokenProcessPool):
                continue
            measured[cell.key] = seconds
    return measured, True


def _round_seconds(options: Options | None) -> float:
    """With no attack and no warm-up, whose set-up can take long. Without options it only gets torch imported."""
    if options is None:
        return 0.0
    kept = {name: value for name, value in options.items() if not name.startswith("attack.") and name != WARM_UP}
    with locations.offline():
        federation = Federation(Config.from_options(kept | {"attack": "none", "eval_every": 0}))
    # The first round also pays for imports.
    first = float(federation.step()["seconds"])
    return first if first > PROBE_SECONDS / 4 else float(federation.step()["seconds"])
