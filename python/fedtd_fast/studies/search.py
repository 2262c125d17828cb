"""Chooses defenses' settings from trials, which have seeds of their own and are scored on validation data."""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedtd_fast.defenses import DEFENSES, stages
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.evaluation.verdicts import LEARNED, judge_model, main_score
from fedtd_fast.settings import canonical
from fedtd_fast.studies.cells import Cell, Planner, require_within_limit
from fedtd_fast.studies.definition import Options, Search, without_folders

# These decide which items are test data.
SPLITTING = {
    *("protocol", "data.split", "data.split_seed", "data.split_column", "data.largest_component"),
    *("data.train_share", "data.validation_share", "data.test_share"),
}


@dataclass(frozen=True)
class Contest:
    """The candidates for cells that differ in their seed only, each with a trial per tuning seed."""

    cells: list[Cell]
    candidates: list[tuple[Options, list[Cell]]]


def plan_contests(search: Search, cells: list[Cell], planner: Planner) -> list[Contest]:
    defenses = {cell.get("defense") for cell in cells}
    defenses |= {stage for defense in defenses for stage in stages.split(defense)}
    for defense in search.spaces.keys() - {without_folders(defense).lower() for defense in defenses}:
        if not all(stage in DEFENSES for stage in stages.split(defense)):
            raise unknown_name("defense to search", defense, defenses)
    if moved := sorted(search.using.keys() & SPLITTING):
        raise InputError(
            f"search.using.{moved[0]} would split the data anew, and so score trials on the reported runs' test data. "
            "Set it for the whole study."
        )
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        if space := search.space_of(cell.get("defense")):
            if cell.get("seed") in search.seeds:
                raise InputError(f"seed {cell.get('seed')} is both reported and in search.seeds. Keep them apart.")
            if fixed := sorted(space.keys() & cell.options.keys()):
                raise InputError(f"{fixed[0]} is both set and searched for {cell.get('defense')}. Remove one.")
            groups.setdefault(canonical(cell.options | {"seed": None}), []).append(cell)
    sizes = (math.prod(map(len, search.space_of(group[0].get("defense")).values())) for group in groups.values())
    require_within_limit(len(cells) + len(search.seeds) * sum(sizes))
    return [Contest(group, _candidates(search, group[0], planner)) for group in groups.values()]


def trials_of(contests: list[Contest]) -> list[Cell]:
    trials = (trial for contest in contests for _, trials in contest.candidates for trial in trials)
    return list({trial.key: trial for trial in trials}.values())


def decide(contest: Contest, metric: str, scores_of: Callable[[Cell], dict[str, Any] | None]) -> dict[str, Any]:
    """The candidates' mean scores, and the best, the first on a tie. One with a failed trial cannot win.

    Nor can one whose model failed, while another's did not.
    """
    ranked: list[dict[str, Any]] = []
    for candidate, trials in contest.candidates:
        scores = [scores_of(trial) for trial in trials]
        values = [_value(found, metric) for found in scores]
        complete = [value for value in values if value is not None]
        score = statistics.fmean(complete) if complete == values else None
        verdict = None if score is None else judge_model([*filter(None, scores)])
        ranked.append({"settings": candidate, "score": score, "verdict": verdict})
    scored = (entry for entry in ranked if entry["score"] is not None)
    best = max(scored, key=lambda entry: (entry["verdict"] == LEARNED, entry["score"]), default={})
    axes = {axis: value for axis, value in contest.cells[0].axes.items() if axis != "seed"}
    return {"axes": axes, "metric": metric, "chosen": best.get("settings"), "candidates": ranked}


def _value(scores: dict[str, Any] | None, metric: str) -> float | None:
    """With no attack to measure, the main score decides. On links, it also stands for accuracy."""
    if scores is None:
        return None
    return scores[main_score(scores)] if metric == "accuracy" or scores[metric] is None else scores[metric]


def _candidates(search: Search, cell: Cell, planner: Planner) -> list[tuple[Options, list[Cell]]]:
    def trial(candidate: Options, seed: int) -> Cell:
        changed = search.using | candidate | {"seed": seed}
        axes = cell.axes | {name: value for name, value in search.using.items() if name in cell.axes}
        return planner.cell(cell.options | changed | {"eval_every": 0}, axes | candidate | {"seed": seed}, trial=True)

    space = search.space_of(cell.get("defense"))
    candidates = (dict(zip(space, values, strict=True)) for values in itertools.product(*space.values()))
    return [(candidate, [trial(candidate, seed) for seed in search.seeds]) for candidate in candidates]
