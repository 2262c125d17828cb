"""What a study would do: its cells, the data that it lacks, and a rough time. Nothing is downloaded or saved."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedtd_fast import cache, settings
from fedtd_fast.config import Config
from fedtd_fast.defenses import NO_DEFENSE
from fedtd_fast.engine.federation import Federation
from fedtd_fast.engine.methods import build_attack
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import kind_of, source_of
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
STEPS, STEPS_TRIED = "attack.generator_steps", 40
# To set up, and for a round.
Seconds = tuple[float, float]
Probe = Callable[[Options], Seconds]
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
                source_of(config).read(config)
        except InputError as error:
            missing[_source(cell)] = str(error)
    return missing


def _attack(cell: Cell) -> str:
    return canonical({name: value for name, value in cell.options.items() if name.startswith("attack")})


def _estimate(cells: list[Cell], how: Execution) -> tuple[float | None, bool]:
    """A round's time is a factor for the size of the federation times a factor for the defense. An attack adds to each
    round, and has a set-up that cells share, both in proportion to that size.

    Each is measured once, as far as `PROBE_SECONDS` reach, and the others are guessed from those.
    """
    if not cells:
        return 0.0, False
    sizes = _firsts(cells, _size)
    of_first_size = [cell for cell in cells if _size(cell) == _size(sizes[0])]
    defenses, attacks = _firsts(of_first_size, lambda cell: cell.get("defense")), _firsts(cells, _attack)
    probes: list[tuple[Probe, Cell]] = [(_round_seconds, sizes[0]), *((_attack_seconds, cell) for cell in attacks)]
    probes += [(_round_seconds, cell) for cell in _firsts(sizes + defenses, lambda cell: cell.key)[1:]]
    measured, complete = _probe(probes, how)
    clean = {key: seconds for (probe, key), (_, seconds) in measured.items() if probe is _round_seconds}
    if not (by_size := {_size(cell): clean[cell.key] for cell in sizes if cell.key in clean}):
        return None, not complete
    timed = {cell.get("defense"): clean[cell.key] for cell in defenses if cell.key in clean}
    usual, usual_factor = statistics.fmean(by_size.values()), statistics.fmean(timed.values() or [1])
    reference = {_size(cell): timed.get(cell.get("defense"), usual_factor) for cell in sizes}
    # In clean rounds at the size that was tried: the set-up, and what the attack adds to a round.
    costs = {
        _attack(cell): [seconds / by_size.get(_size(cell), usual) for seconds in found]
        for cell in attacks
        if (found := measured.get((_attack_seconds, cell.key)))
    }

    def own_seconds(cell: Cell) -> float:
        defended = timed.get(cell.get("defense"), usual_factor) / reference[_size(cell)]
        rounds = cell.get("rounds") * (defended + costs.get(_attack(cell), (0, 0))[1])
        return float(rounds * by_size.get(_size(cell), usual))

    def shared_seconds(cell: Cell) -> float:
        return (int(cell.get(WARM_UP) or 0) + costs.get(_attack(cell), (0, 0))[0]) * by_size.get(_size(cell), usual)

    shared = _firsts(cells, lambda cell: cell.shared_work)
    return sum(map(own_seconds, cells)) + sum(map(shared_seconds, shared)), not complete


def _probe(probes: list[tuple[Probe, Cell]], how: Execution) -> tuple[dict[tuple[Probe, str], Seconds], bool]:
    """By probe and cell, and whether time sufficed. A process can be left in the middle of a slow round."""
    measured: dict[tuple[Probe, str], Seconds] = {}
    with closing(LocalProcess(how.threads)) as worker:
        worker.submit(_round_seconds, None).result()
        deadline = time.monotonic() + PROBE_SECONDS
        for probe, cell in probes:
            started = time.monotonic()
            try:
                measured[probe, cell.key] = worker.submit(probe, how.machine | cell.options).result(deadline - started)
            except TimeoutError:
                return measured or {(probe, cell.key): (0.0, time.monotonic() - started)}, False
            except (InputError, BrokenProcessPool):
                continue
    return measured, True


def _round_seconds(options: Options | None) -> Seconds:
    """With no attack. Without options it only gets torch imported."""
    if options is None:
        return 0.0, 0.0
    return 0.0, _round_of(_federation(_without(options, "attack") | {"attack": "none"})[0])


def _attack_seconds(options: Options) -> Seconds:
    """Its set-up, and what it adds to a round. A trigger's training is timed over a few steps, and scaled up."""
    if options.get("attack") == "none":
        return 0.0, 0.0
    undefended = _without(options, "defense") | {"defense": NO_DEFENSE}
    plain, config = _round_seconds(undefended)[1], Config.from_options(undefended)
    steps = getattr(build_attack(config, kind_of(config))[0], STEPS.removeprefix("attack."), 0)
    if steps <= 2 * STEPS_TRIED:
        federation, set_up = _federation(undefended)
    else:
        with _scratch_cache():
            # The first also pays for imports and the partition.
            _federation(undefended | {STEPS: 1})
            fewer = _federation(undefended | {STEPS: 2})[1]
            federation, more = _federation(undefended | {STEPS: 2 + STEPS_TRIED})
        set_up = fewer + max(0.0, more - fewer) * steps / STEPS_TRIED
    return set_up, max(0.0, _round_of(federation) - plain)


def _federation(options: Options) -> tuple[Federation, float]:
    """With no warm-up, and the seconds that it took to set up."""
    started = time.perf_counter()
    with locations.offline():
        federation = Federation(Config.from_options(_without(options, WARM_UP) | {"eval_every": 0}))
    return federation, time.perf_counter() - started


@contextmanager
def _scratch_cache() -> Iterator[None]:
    """An entry from an earlier dry run would hide what training costs."""
    with tempfile.TemporaryDirectory() as folder, cache.kept_in(Path(folder)):
        yield


def _round_of(federation: Federation) -> float:
    # The first round also pays for imports.
    first = float(federation.step()["seconds"])
    return first if first > PROBE_SECONDS / 4 or federation.finished else float(federation.step()["seconds"])


def _without(options: Options, option: str) -> Options:
    """Without its settings too."""
    return {name: value for name, value in options.items() if not f"{name}.".startswith(f"{option}.")}
