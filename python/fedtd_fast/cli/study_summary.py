"""A study's outcome, or its forecast, for people to read."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from fedtd_fast.cli.printing import duration, print_table, say
from fedtd_fast.evaluation import verdicts
from fedtd_fast.settings import canonical
from fedtd_fast.studies.notes import remarks
from fedtd_fast.studies.places import Places
from fedtd_fast.studies.results import SavedStudy, attacker_count, success_reading

MEASURES = ("accuracy", "balanced_accuracy", "auc", "attack_success", "failure_rate", "balanced", "victims")
# By the main score.
SHOWN = {"accuracy": ("accuracy", "balanced_accuracy"), "auc": ("auc",)}
ROWS_SHOWN = 60
FAILURES_SHOWN = 10


def summarise(study: SavedStudy, seconds: float) -> dict[str, Any]:
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    axes = [axis for axis in study.axes if axis != "seed"]
    for cell in study.cells:
        if cell.result:
            # Two levels may have one label.
            place = (*(str(cell.axes.get(axis, "-")) for axis in axes), canonical(cell.options | {"seed": None}))
            groups.setdefault(place, []).append(cell.with_controls)
    judged = {place: verdicts.judge(runs) for place, runs in groups.items()}
    finished, places = [cell for cell in study.cells if cell.result], Places.of(study.cells)
    return {
        "name": study.name,
        "folder": str(study.folder),
        "cells": len(study.cells),
        "finished": len(finished),
        "seconds": seconds,
        "success_reading": success_reading([cell.with_controls for cell in finished]),
        "means": [
            {"axes": dict(zip(axes, place[:-1], strict=True)), "runs": len(runs)}
            | {"attackers": attacker_count(runs[0]), "main_score": verdicts.main_score(runs[0])}
            | {name: _mean(runs, name) for name in MEASURES}
            | {"verdict": str(judged[place]), "doubts": judged[place].doubts}
            for place, runs in groups.items()
        ],
        **{field: [at.line(places, finished) for at in remarks(study.cells, field)] for field in ("notes", "warnings")},
        "failures": [
            {"cell": cell.key, "axes": cell.axes, "place": places.name(cell.axes), "error": cell.error}
            for cell in study.cells
            if not cell.result
        ],
    }


def print_outcome(summary: Mapping[str, Any]) -> None:
    if means := summary["means"]:
        _print_means(means)
        for words in dict.fromkeys(words for mean in means for words in mean["doubts"] if ":" in words):
            say(f"Verdict: {words}.", "yellow")
        say(f"... and {len(means) - ROWS_SHOWN:,} more rows.\n" if len(means) > ROWS_SHOWN else "")
    print_progress(summary)
    say(f"Results: {summary['folder']}/results.csv. For tables and figures: fedtd report {summary['folder']}")


def _print_means(means: list[dict[str, Any]]) -> None:
    """To fit 80 columns, the axes form an outline in the first, and a count that all rows share is said once."""
    axes, attackers = [*means[0]["axes"]], {mean["attackers"] for mean in means} - {0}
    runs = {mean["runs"] for mean in means}
    counts = [*["runs"] * (len(runs) > 1), *["attackers"] * ("malicious" in axes or len(attackers) > 1), "victims"]
    shown = [*dict.fromkeys(name for mean in means for name in SHOWN[mean["main_score"]]), "attack_success", "balanced"]
    rows: list[list[str]] = []
    above: list[str] = []
    for mean in means[:ROWS_SHOWN]:
        *path, last = _outline(mean["axes"].values()) or [""]
        rows += [[line] for depth, line in enumerate(path) if path[: depth + 1] != above[: depth + 1]]
        figures = ((mean[name], ",.0f" if name in counts else ".1f") for name in (*counts, *shown))
        verdict = "\n".join(words.partition(":")[0] for words in mean["doubts"]) or verdicts.LEARNED
        rows.append([last, *("-" if value is None else format(value, form) for value, form in figures), verdict])
        above = path
    titles = [name.replace("_", "\n") for name in (*counts, *shown)]
    print_table(rows, ["\n".join(_outline(axes)), *titles, "verdict"], numbers_from=1)
    if len(runs) == 1 and (seeds := min(runs)) > 1:
        say(f"Each row is the mean of {seeds:,} seeds.")


def _outline(levels: Iterable[str]) -> list[str]:
    return [" " * depth + level for depth, level in enumerate(levels)]


def print_progress(summary: Mapping[str, Any]) -> None:
    if summary["success_reading"]:
        say(summary["success_reading"])
    for note in summary["notes"]:
        say(f"Note: {note}")
    for warning in summary["warnings"]:
        say(f"Warning: {warning}", "yellow")
    for failure in summary["failures"][:FAILURES_SHOWN]:
        say(f"Failed ({failure['place'] or 'the only cell'}): {failure['error']}", "red")
    say(f"{summary['finished']:,} of {summary['cells']:,} cells are finished, after {duration(summary['seconds'])}.")
    if summary["failures"]:
        say(f"{len(summary['failures']):,} failed: see {summary['folder']}/failed. The same command tries them again.")


def print_forecast(forecast: Mapping[str, Any]) -> None:
    cells = forecast["cells"]
    places = Places([(cell["axes"], cell["options"]) for cell in cells])
    for cell in cells:
        say(f"{cell['state']:<9} {'trial: ' if cell['trial'] else ''}{places.name(cell['axes']) or 'the only cell'}")
    say(f"\n{forecast['name']}: {forecast['description']}" if forecast["description"] else "")
    counts = {state: sum(cell["state"] == state for cell in cells) for state in ("finished", "to run", "no data")}
    say(f"{len(cells):,} cells: " + ", ".join(f"{count:,} {state}" for state, count in counts.items()) + ".")
    for dataset, advice in forecast["missing_data"].items():
        say(f"Missing data, {dataset}: {advice}", "yellow")
    if not forecast["missing_data"]:
        say("Missing data: none.")
    if forecast["seconds"] is None:
        say("Time estimate: none, since no cell could be tried.")
    else:
        bound = "more than" if forecast["lower_bound"] else "about"
        say(f"Time estimate: {bound} {duration(forecast['seconds'])} on {forecast['workers']} worker(s).")
        say("It counts the rounds and the triggers of cells that have their data, but neither scoring nor the report.")


def _mean(runs: list[dict[str, Any]], name: str) -> float | None:
    values = [run[name] for run in runs if run.get(name) is not None]
    return statistics.fmean(values) if values else None
