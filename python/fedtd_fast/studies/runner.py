"""A study from its definition to its folder: the search's trials, then the reported cells."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from fedtd_fast import settings
from fedtd_fast.engine.progress import progress_bar
from fedtd_fast.importers import last_read
from fedtd_fast.settings import canonical
from fedtd_fast.storage.files import WriteError, writable_folder
from fedtd_fast.studies import results, search
from fedtd_fast.studies.cells import Cell, Planner
from fedtd_fast.studies.definition import Definition, read_definition
from fedtd_fast.studies.execution import Execution, WorkerPool
from fedtd_fast.studies.freshness import code_version, refuse_earlier_release, stale_cells
from fedtd_fast.studies.jobs import Ending, Job
from fedtd_fast.studies.schedule import play_all
from fedtd_fast.studies.shares import refuse_too_many_attackers
from fedtd_fast.studies.store import Record, Store

# results.csv is rewritten after each cell, unless that would take more than this part of the time.
CSV_SHARE = 0.05


def run_study(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    set: Mapping[str, Any] | None = None,
    grid: Mapping[str, list[Any]] | None = None,
    progress: bool = False,
    **execution: Any,
) -> results.SavedStudy:
    """Runs the cells of a preset or a TOML file that `out` lacks. The options are those of `fedtd study`."""
    return complete(read_definition(source, quick=quick, overrides=set, axes=grid), out, progress=progress, **execution)


def complete(
    definition: Definition, out: str | os.PathLike[str], *, progress: bool, **execution: Any
) -> results.SavedStudy:
    how, plan = settings.build(Execution, execution), Plan(definition)
    store = Store(writable_folder(out).absolute())
    refuse_earlier_release(store, how.other_code)
    if store.is_of_earlier_release():
        store.retire_all()
    with ExitStack() as stack:
        stack.callback(last_read.forget)
        _Run(plan, store, how, progress, stack).complete()
    return results.open_study(store.folder)


class Plan:
    """All that can be known, and checked, before anything runs."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self._planner = definition, Planner()
        self.cells = self._planner.cells(definition)
        self._contests = search.plan_contests(definition.search, self.cells, self._planner)
        self.trials = search.trials_of(self._contests)
        # A search may yet choose how many attackers its rule assumes, and passes over the trials that fail.
        tuned = {cell.key for contest in self._contests for cell in contest.cells}
        refuse_too_many_attackers(cell for cell in self.cells if cell.key not in tuned)

    def decided(self, store: Store) -> tuple[list[Cell], list[Cell], list[Record]]:
        """The cells with the settings that finished trials choose, those still without any, and the choices."""
        tuned, undecided, decisions = {}, [], []
        for contest in self._contests:
            decision = search.decide(
                contest, self.definition.search.metric, lambda trial: (store.record(trial.key) or {}).get("validation")
            )
            decisions.append(decision)
            for cell in contest.cells:
                if decision["chosen"] is None:
                    # A key of its own, since the same cell with default settings is not its result.
                    tuned[cell.key] = Cell(f"{cell.key}0", cell.options, cell.axes)
                    undecided.append(tuned[cell.key])
                else:
                    tuned[cell.key] = self._planner.cell(cell.options | decision["chosen"], cell.axes)
        return [tuned.get(cell.key, cell) for cell in self.cells], undecided, decisions

    def manifest(self, cells: list[Cell], decisions: list[Record]) -> Record:
        axes: dict[str, dict[str, Any]] = {}
        for axis, value in (place for cell in cells for place in cell.axes.items()):
            axes.setdefault(axis, {})[canonical(value)] = value
        return {
            "name": self.definition.name,
            "description": self.definition.description,
            "quick": self.definition.quick,
            "axes": {axis: list(values.values()) for axis, values in axes.items()},
            "search": decisions,
            "cells": [asdict(cell) for cell in cells],
        }


class _Run:
    def __init__(self, plan: Plan, store: Store, how: Execution, progress: bool, stack: ExitStack) -> None:
        self._plan, self._store, self._how, self._progress, self._stack = plan, store, how, progress, stack
        self._pool: WorkerPool | None = None
        self._cells: list[Cell] = []
        self._decisions: list[Record] = []
        self._results: dict[str, Record] = {}
        self._csv_due = 0.0

    def complete(self) -> None:
        if self._plan.trials:
            self._retire_stale(self._plan.trials)
            self._adopt_choices()
            self._play(self._plan.trials, "search", lambda: None)
        undecided = self._adopt_choices()
        for cell in undecided:
            errors = (
                self._store.failure(trial.key)
                for trial in self._plan.trials
                if trial.get("defense") == cell.get("defense")
            )
            first = next(filter(None, errors), {"error": "there are no validation data."})
            self._store.fail(cell.key, f"its search has no winner: {first['error']}")
        skipped = {cell.key for cell in undecided}
        try:
            self._play([cell for cell in self._cells if cell.key not in skipped], "cells", self._refresh_csv)
        except BaseException:
            with suppress(WriteError):
                self._publish()
            raise
        self._publish()

    def _adopt_choices(self) -> list[Cell]:
        self._cells, undecided, self._decisions = self._plan.decided(self._store)
        self._retire_stale(self._cells)
        self._publish()
        return undecided

    def _retire_stale(self, cells: list[Cell]) -> None:
        with self._store.claim("study", wait=True):
            stale = stale_cells(cells, self._store, self._how.machine, self._how.other_code)
            self._store.retire([cell.key for cell in stale])

    def _play(self, cells: list[Cell], label: str, after_each: Callable[[], None]) -> None:
        finished = self._store.finished_keys()
        if not (pending := [cell for cell in cells if cell.key not in finished]):
            return
        expected = pending + (self._cells if cells is self._plan.trials else [])
        pool = self._pool = self._pool or self._stack.enter_context(self._how.pool(expected))
        shared = self._how.checkpoint_every, code_version(), secrets.token_hex()
        jobs = [Job(cell, self._store, pool.machine, *shared) for cell in pending]
        with progress_bar(label, len(cells), shown=self._progress, done=len(cells) - len(pending)) as show:
            failed = 0
            for done, outcome in enumerate(play_all(jobs, pool.workers, pool.play), len(cells) - len(pending) + 1):
                failed += outcome is Ending.FAILED
                show(done, f"{failed:,} failed" if failed else "")
                after_each()

    def _publish(self) -> None:
        with self._store.claim("study", wait=True):
            self._store.sweep()
            self._store.save_manifest(self._plan.manifest(self._cells, self._decisions))
            self._write_csv()

    def _refresh_csv(self) -> None:
        if (now := time.monotonic()) >= self._csv_due:
            with self._store.claim("study", wait=True):
                self._write_csv()
            self._csv_due = now + (time.monotonic() - now) / CSV_SHARE

    def _write_csv(self) -> None:
        """Reads the folder, and so has the cells that other processes finished too."""
        for key in (self._store.finished_keys() - self._results.keys()) & {cell.key for cell in self._cells}:
            if record := self._store.record(key):
                self._results[key] = record["result"]
        cells = [results.SavedCell(at.key, at.axes, at.options, self._results.get(at.key)) for at in self._cells]
        results.write_csv(self._store.folder / "results.csv", results.table_rows(results.controlled(cells)))
