"""An audit's runs, as the cells of a study. Each is played once, and kept in the folder for when it is asked again."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.evaluation.verdicts import main_score
from fedtd_fast.studies import results
from fedtd_fast.studies.cells import Cell, Planner
from fedtd_fast.studies.definition import Definition, Level, Options, Search
from fedtd_fast.studies.execution import Execution, WorkerPool
from fedtd_fast.studies.freshness import code_version, stale_cells
from fedtd_fast.studies.jobs import Job
from fedtd_fast.studies.schedule import play_all
from fedtd_fast.studies.store import Record, Store

NO_ATTACK = {"attack": "none"}
# No more runs than this are asked for at once, so more workers would stand idle.
MOST_WORKERS = 16


@dataclass(frozen=True)
class Pair:
    """A run, and its control on the same seed."""

    run: Record
    control: Record

    @property
    def success(self) -> float | None:
        return self.run["attack_success"]

    @property
    def poisoning(self) -> float | None:
        fooled = self.control["attack_success"]
        return None if self.success is None or fooled is None else self.success - fooled

    @property
    def accuracy_lost(self) -> float:
        """In the task's main score, which on links is AUC."""
        return float(self.control[score := main_score(self.run)] - self.run[score])


class Cells:
    """`base` holds the options of every run, among them the defense and its settings. Building it checks them."""

    def __init__(self, base: Options) -> None:
        self.base, self._planner = base, Planner()
        defenses = [Level(name, {"defense": name}) for name in (base["defense"], ORACLE, NO_DEFENSE)]
        # As one study, so that the controls get the network that the defense needs.
        self.planned = self._planner.cells(
            Definition("", "", False, base | NO_ATTACK, [{"defense": defenses}], Search())
        )

    def defended(self, options: Options) -> Cell:
        return self._planner.cell(self.base | options, {})

    def control(self, defense: str, options: Options) -> Cell:
        kept = {name: value for name, value in self.base.items() if not name.startswith("defense.")}
        return self._planner.cell(kept | options | {"defense": defense}, {})


class Runs:
    """`errors` says why runs failed. Workers start with the first run that the folder lacks, and end with `stack`."""

    def __init__(self, store: Store, how: Execution, stack: ExitStack) -> None:
        self.errors: dict[str, str] = {}
        self._store, self._how, self._stack = store, how, stack
        self._results: dict[str, Record] = {}
        self._pool: WorkerPool | None = None

    def play(self, cells: Iterable[Cell]) -> None:
        new = list(
            {cell.key: cell for cell in cells if not (cell.key in self._results or cell.key in self.errors)}.values()
        )
        with self._store.claim("study", wait=True):
            stale = stale_cells(new, self._store, self._how.machine, self._how.other_code)
            self._store.retire([cell.key for cell in stale])
        finished = self._store.finished_keys()
        if pending := [cell for cell in new if cell.key not in finished]:
            pool = self._pool = self._pool or self._stack.enter_context(self._how.pool(pending[:1] * MOST_WORKERS))
            jobs = [
                Job(cell, self._store, pool.machine, self._how.checkpoint_every, code_version()) for cell in pending
            ]
            list(play_all(jobs, pool.workers, pool.play))
        for cell in new:
            if (record := self._store.record(cell.key)) is None:
                self.errors[cell.key] = (self._store.failure(cell.key) or {}).get("error", "its record was lost.")
            elif record["result"][main_score(record["result"])] is None:
                self.errors[cell.key] = "there are no test data to score."
            else:
                self._results[cell.key] = record["result"]

    def error(self, cells: list[tuple[Cell, Cell]]) -> str | None:
        return next((self.errors[cell.key] for pair in cells for cell in pair if cell.key in self.errors), None)

    def result(self, cell: Cell) -> Record | None:
        return self._results.get(cell.key)

    def pairs(self, cells: list[tuple[Cell, Cell]]) -> list[Pair] | None:
        """Plays them if need be. None if any failed, since the seeds that are left would be no fair sample."""
        self.play(cell for pair in cells for cell in pair)
        if self.error(cells):
            return None
        return [Pair(self._results[run.key], self._results[control.key]) for run, control in cells]

    def publish(self, name: str, description: str, cells: list[Cell]) -> results.SavedStudy:
        """Makes the folder a study of these cells."""
        axes = {axis: list(dict.fromkeys(cell.axes[axis] for cell in cells)) for axis in cells[0].axes}
        described = {"name": name, "description": description, "quick": False, "axes": axes, "search": []}
        with self._store.claim("study", wait=True):
            self._store.sweep()
            self._store.save_manifest(described | {"cells": [asdict(cell) for cell in cells]})
            study = results.open_study(self._store.folder)
            results.write_csv(self._store.folder / "results.csv", study.rows())
        return study
