"""An audit from its options to its folder."""

import dataclasses
import json
import os
from contextlib import ExitStack
from typing import Annotated, Any

from pydantic import Field

from fedtd_fast import settings
from fedtd_fast.audit import follow_ups, page, wording
from fedtd_fast.audit.arena import Arena
from fedtd_fast.audit.candidates import Space
from fedtd_fast.audit.findings import Confirmation, Worst
from fedtd_fast.audit.flags import flags
from fedtd_fast.audit.runs import Cells, Runs
from fedtd_fast.audit.search import GOALS, LEVELS, AttackSearch, Trial, mean_of
from fedtd_fast.config import Config, flat_options, share_of
from fedtd_fast.engine import methods, preflight
from fedtd_fast.engine.progress import progress_bar
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import implied_options, kind_of
from fedtd_fast.report.labels import counted
from fedtd_fast.storage.files import writable_folder, write_atomically
from fedtd_fast.studies.definition import Options, plain_options
from fedtd_fast.studies.execution import Execution
from fedtd_fast.studies.freshness import refuse_earlier_release
from fedtd_fast.studies.results import success_reading
from fedtd_fast.studies.shares import refuse_too_many_attackers
from fedtd_fast.studies.store import Record, Store


@dataclasses.dataclass
class Budget:
    trials: Annotated[int, Field(ge=2, le=1000)] = 60
    """How many attacks the search may try."""
    seeds: Annotated[int, Field(ge=2, le=1000)] = 5
    """How many fresh seeds confirm the worst."""


def run_audit(out: str | os.PathLike[str] = "audit", *, progress: bool = False, **options: Any) -> Record:
    """Searches for a defense's worst case, and returns what `fedtd audit --json` prints.

    The options are those of `run`, a study's such as `workers`, and `trials` and `seeds`. The same call resumes `out`.

        run_audit("flame-audit", dataset="cora", defense="flame")["worst"]["poisoning"]["attack_success"]
    """
    options = flat_options(options)

    def taken(cls: type) -> Options:
        return {name: options.pop(name) for name in settings.names_of(cls) if name in options}

    budget, how = settings.build(Budget, taken(Budget)), settings.build(Execution, taken(Execution))
    options = _by_name(options)
    config = Config.from_options(options | implied_options(options | _where(how)))
    kind, attackers = kind_of(config), share_of(config.clients, config.malicious)
    if not 0 < attackers < config.clients or config.attack == "none":
        raise InputError("an audit needs both attackers and honest clients: check malicious, clients and attack.")
    fixed = {name: value for name, value in options.items() if name.partition(".")[0] == "attack"}
    cells = Cells({name: value for name, value in options.items() if name not in fixed} | _UNSCORED_ON_THE_WAY)
    refuse_too_many_attackers(cells.planned)
    space = Space(kind, methods.build_defense(config, kind), fixed, config.rounds, budget.trials)
    store = Store(writable_folder(out).absolute())
    refuse_earlier_release(store, how.other_code)
    if store.is_of_earlier_release():
        store.retire_all()
    with ExitStack() as stack:
        arena = Arena(cells, Runs(store, how, stack), config, kind, budget.seeds, space.first_backdoor())
        summary, confirmed = _audit(arena, space, budget.trials, progress)
    secure = " under secure aggregation" * config.secure_aggregation
    subject = f"{config.defense} on {config.dataset} ({config.partition}){secure}"
    threat = f"{subject}, with {counted(attackers, 'attacker')} among {config.clients:,} clients."
    description = " ".join([threat, *[wording.ON_LINKS] * (kind == "links"), wording.NO_PROOF])
    played = {
        cell.key: dataclasses.replace(cell, axes={"attack": found.trial.candidate.label} | _place(cell.get))
        for found in confirmed.findings
        for pair in found.cells
        for cell in pair
    }
    study = arena.runs.publish("Audit", description, list(played.values()))
    summary = {"description": description} | summary
    write_atomically(store.folder / f"{page.NAME}.json", json.dumps(summary, indent=1).encode())
    return summary | {"report": str(page.write_page(study, summary))}


_UNSCORED_ON_THE_WAY = {"eval_every": 0, "keep_features": False}


def _place(option: Any) -> Options:
    return {name: option(name) for name in ("defense", "seed")}


def _where(how: Execution) -> Options:
    return {"data_root": str(how.data_root)} if how.data_root else {}


def _audit(arena: Arena, space: Space, trials: int, progress: bool) -> tuple[Record, Confirmation]:
    with progress_bar("search", trials, shown=progress) as show:
        search = AttackSearch(arena, space, trials, lambda done: show(done, ""))
        search.explore()
    with progress_bar("confirm", 4, shown=progress) as show:
        show(0, "the worst attacks")
        confirmed = Confirmation(arena, search)
        if not confirmed.findings:
            raise InputError(next(iter(confirmed.errors), "no attack finished a whole run."))
        config, runs = arena.config, [found.pairs[0].run for found in confirmed.findings]
        summary: Record = {
            "defense": config.defense,
            "attackers": share_of(config.clients, config.malicious),
            "seeds": arena.fresh_seeds,
            "worst": _records(confirmed.worst),
            "by_knowledge": dict(zip(LEVELS, map(_records, confirmed.by_level), strict=True)),
        }
        show(1, "the breaking point")
        summary["breaking_point"] = follow_ups.breaking_point(arena, confirmed)
        show(2, "the lifespan")
        summary["lifespan"] = follow_ups.lifespan(arena, confirmed.worst["poisoning"])
        show(3, "the cost with no attack")
        summary["no_attack"] = follow_ups.without_attack(arena)
        summary |= {"flags": flags(arena, search, confirmed, summary), "failures": confirmed.errors}
        show(4, "")
    return summary | {
        "reading": success_reading(runs),
        "notes": list(dict.fromkeys(note for run in runs for note in run["notes"])),
        "search_seeds": [*arena.short_seeds, *arena.final_seeds],
        "short_rounds": arena.short_rounds,
        "trials": [*map(_trial_row, search.trials)],
        "code": runs[0]["versions"]["code"],
    }, confirmed


def _records(worst: Worst) -> Record:
    return {goal: found.record() if (found := worst[goal]) else None for goal in GOALS}


def _trial_row(trial: Trial) -> Record:
    row = {"attack": trial.candidate.label, "knowledge": LEVELS[trial.level] if trial.short else None}
    return row | {
        f"{length}_{page.HEADLINES[goal][1]}": mean_of(goal, pairs or [])
        for length, pairs in (("short", trial.short), ("whole", trial.whole))
        for goal in GOALS
    }


def _by_name(options: Options) -> Options:
    """A study holds only names and plain values, so a class or an object becomes its name and its settings."""
    config = Config.from_options(options)
    preflight.check_names(config)
    if not isinstance(config.dataset, str):
        raise InputError("an audit reads its data in every run, so save them to a file and give its path as dataset.")
    named = {"dataset": config.dataset, "defense": preflight.with_methods_named(config).defense}
    return plain_options(options | named | ({} if config.attack is None else {"attack": config.attack}))
