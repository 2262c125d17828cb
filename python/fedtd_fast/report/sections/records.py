"""The study's own record: what did not finish, what a search chose, how long it took and how it was set."""

import dataclasses
from typing import Any

from fedtd_fast.evaluation.verdicts import LEARNED
from fedtd_fast.report import labels, plotting, tables
from fedtd_fast.report.document import Box, Section, Table
from fedtd_fast.report.estimates import Metric, estimate
from fedtd_fast.report.grid import Grid, SeedGroup, grouped
from fedtd_fast.studies.store import Record

MAX_CAUSES = 50
CELLS_NAMED = 3
MAX_VALUES = 12
PER_ROUND = Metric("seconds_per_round", "Milliseconds per round", "ms per round", -1)
ALL_ROUNDS = Metric("seconds", "Seconds for all rounds", "s for all rounds", -1)


def seconds_of(result: Record) -> float:
    """Evaluation is not timed."""
    return float(result["setup_seconds"] + result["config"]["rounds"] * result["seconds_per_round"])


def unfinished(grid: Grid, painter: plotting.Painter) -> Section:
    text = "These are in no mean. Running the same study command again tries them."
    section = Section("unfinished", "Failed and missing cells", text)
    if not (cells := [cell for cell in grid.study.cells if not cell.result]):
        return section
    causes = sorted(grouped(cells, lambda cell: cell.error).items(), key=lambda cause: cause[0] is None)
    rows = []
    for error, found in causes[:MAX_CAUSES]:
        named = "; ".join(_place(grid, cell.axes) or "the only cell" for cell in found[:CELLS_NAMED])
        named += "; …" if len(found) > CELLS_NAMED else ""
        rows.append([Box(error or "Not run yet."), Box(named), Box(f"{len(found):,}")])
    caption = f"The first {MAX_CAUSES} of {len(causes):,} causes." if len(causes) > MAX_CAUSES else ""
    section.blocks.append(Table("", "By cause", caption, ["Cause", "Cells", "Count"], rows, labels=2))
    section.data["unfinished"] = [
        grid.columns(cell.axes, ["error", "cell"])
        | {"seed": cell.options.get("seed", 0), "error": cell.error, "cell": cell.key}
        for cell in cells
    ]
    return section


def search(grid: Grid, painter: plotting.Painter) -> Section:
    text = "Each candidate was scored on validation data, in cells whose seeds the results above do not use."
    section, entries = Section("search", "Search of settings", text), grid.study.search
    if not entries:
        return section
    rows = []
    for entry in entries:
        scores = "; ".join(f"{_settings(at['settings'])}: {_score(at)}" for at in entry["candidates"])
        chosen = _settings(entry["chosen"]) if entry["chosen"] else "none: no candidate has a score"
        sound = not any(_failure(at) for at in entry["candidates"] if at["settings"] == entry["chosen"])
        rows.append([Box(_place(grid, entry["axes"]) or "every cell"), Box(chosen, bold=sound), Box(scores)])
    caption = f"Scores are the mean of {entries[0]['metric']}, or with no attack of the main score, in percent."
    section.blocks.append(Table("search", "Choices", caption, ["Cells", "Chosen", "Candidates"], rows, labels=3))
    section.data["search"] = [
        grid.columns(entry["axes"], ["candidate", "score", "chosen"])
        | {"candidate": _settings(at["settings"]), "metric": entry["metric"], "score": at["score"]}
        | {"chosen": at["settings"] == entry["chosen"], "verdict": at.get("verdict")}
        for entry in entries
        for at in entry["candidates"]
    ]
    return section


def times(grid: Grid, painter: plotting.Painter) -> Section:
    def entry(group: SeedGroup, metric: Metric) -> Box:
        runs = [cell.result for cell in group.runs.values() if cell.result]
        scale = 1000 if metric == PER_ROUND else group.config["rounds"]
        return Box.of(estimate(scale * run[PER_ROUND.name] for run in runs))

    ran = {f"{group.result['engine']} on {group.result['device']}" for group in grid.groups}
    text = (
        f"The engine was {' or '.join(sorted(ran))}. Cells that ran at the same time slowed one another. Setting up is "
        "left out, because cells share their partitions, triggers and warm-ups, and the first to need one makes it. "
        "results.csv has each cell's setup_seconds."
    )
    caption = "Wall time of the rounds, without set-up or evaluation."
    found = tables.pivot(grid, [PER_ROUND, ALL_ROUNDS], entry, name="time", title="Time", caption=caption, judged=False)
    return Section("time", "Time", text, [dataclasses.replace(at, folded=at is not found[0]) for at in found])


def settings(grid: Grid, painter: plotting.Painter) -> Section:
    """Defenses give one name to different settings, so theirs are listed by defense."""
    values: dict[str, dict[str, None]] = {}
    for group in grid.groups:
        counts = {"attackers": group.counts["attackers"]}
        versions = {f"version.{name}": value for name, value in group.result["versions"].items()}
        for name, value in (group.config | counts | versions).items():
            if name not in ("set", "seed") and value is not None:
                owner = f" ({group.defense})" if name.startswith("defense.") else ""
                values.setdefault(name + owner, {})[labels.written(value)] = None
    rows = [
        [Box(name), Box(", ".join([*found][:MAX_VALUES]) + (", …" if len(found) > MAX_VALUES else ""))]
        for name, found in sorted(values.items(), key=lambda item: item[0].partition(".")[0] * ("." in item[0]))
    ]
    caption = "With defaults filled in. results.csv has them for each cell."
    table = Table("", "Every option and version", caption, ["Name", "Values"], rows, labels=2, folded=True)
    return Section("settings", "Settings", blocks=[table] if rows else [])


def _place(grid: Grid, axes: dict[str, Any]) -> str:
    return labels.joined(labels.level(axis, value) + grid.places.aside(axis, value) for axis, value in axes.items())


def _settings(chosen: dict[str, Any]) -> str:
    return labels.joined(labels.setting(name.removeprefix("defense."), value) for name, value in chosen.items())


def _score(candidate: Record) -> str:
    return "no score" if candidate["score"] is None else f"{candidate['score']:.1f}{_failure(candidate)}"


def _failure(candidate: Record) -> str:
    return "" if (verdict := candidate.get("verdict")) in (None, LEARNED) else f" ({verdict})"
