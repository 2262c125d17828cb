"""Writes DIR/audit.html."""

from pathlib import Path

from fedtd_fast.audit import wording
from fedtd_fast.audit.search import GOALS
from fedtd_fast.report import build, local_paths
from fedtd_fast.report.document import Box, Command, Notes, Section, Table, number
from fedtd_fast.studies.results import SavedStudy
from fedtd_fast.studies.store import Record

NAME = "audit"
HEADLINES = {
    "backdoor": ("Backdoor: success", "attack_success"),
    "poisoning": ("Poisoning: success above the oracle's", "poisoning"),
    "accuracy": ("Accuracy below the oracle's", "accuracy_lost"),
}


def write_page(study: SavedStudy, summary: Record) -> Path:
    hide = local_paths.path_hider(study)
    study, summary = local_paths.without_paths(study, hide), hide(summary)
    sections = [_flags(summary), *map(_stated, wording.statements(summary))]
    sections[4:4] = [_by_knowledge(summary)]
    return build.write_page(
        study,
        [section for section in (*sections, _trials(summary)) if section.text or section.blocks],
        NAME,
        facts={"Trials": f"{len(summary['trials']):,}", "Fresh seeds": ", ".join(map(str, summary["seeds"]))},
        reading=f"{wording.INTERVALS} {summary['reading']}",
        files={"Every figure (JSON)": f"{NAME}.json", "The runs on fresh seeds (CSV)": "results.csv"},
    )


def level_rows(summary: Record) -> list[list[Box]]:
    """A row for each level of knowledge, with the worst for each goal."""

    def entry(found: Record | None, name: str) -> Box:
        if found is None:
            return Box()
        loud = "does not count" if name != "accuracy_lost" and not found["counts"] else ""
        return Box(number(found[name]), wording.bracket(found, name), verdict=loud)

    return [
        [Box(level), *(entry(worst[goal], HEADLINES[goal][1]) for goal in GOALS)]
        for level, worst in summary["by_knowledge"].items()
    ]


def _stated(statement: wording.Statement) -> Section:
    name = statement.title.lower().removeprefix("the ").replace(" ", "-")
    return Section(name, statement.title, statement.text, [Command(statement.repeat)] if statement.repeat else [])


def _flags(summary: Record) -> Section:
    lines = [*summary["flags"], *summary["failures"]]
    return Section("flags", "Read these first", "", [Notes("Results that call for a look", lines)] if lines else [])


def _by_knowledge(summary: Record) -> Section:
    levels = " ".join(f"At the level {level}, attackers {means}." for level, means in wording.KNOWLEDGE.items())
    text = (
        f"{levels} Each level may use the attacks of those below it, and does unless one of its own is clearly worse."
    )
    header = ["Knowledge", *(HEADLINES[goal][0] for goal in GOALS)]
    section = Section("knowledge", "The worst at each level of knowledge", text)
    section.blocks.append(Table("knowledge", "The worst found", "In points.", header, level_rows(summary)))
    uses: dict[str, list[str]] = {}
    for level, worst in summary["by_knowledge"].items():
        for goal in (goal for goal in GOALS if worst[goal]):
            uses.setdefault(wording.Statement("", "", worst[goal]).repeat, []).append(f"{goal} at {level}")
    section.blocks += [Command(command, f"For {', '.join(places)}:") for command, places in uses.items()]
    return section


def _trials(summary: Record) -> Section:
    def figures(trial: Record, prefix: str) -> list[Box]:
        values = (trial[prefix + HEADLINES[goal][1]] for goal in GOALS)
        return [Box() if value is None else Box(number(value)) for value in values]

    rows = [
        [Box(at["attack"]), Box(at["knowledge"] or "failed"), *figures(at, "short_"), *figures(at, "whole_")]
        for at in summary["trials"]
    ]
    header = ["Attack", "Knowledge", *["Success", "Poisoning", "Accuracy lost"] * 2]
    spans = [("", 2), (f"After {summary['short_rounds']:,} rounds", 3), ("After whole runs", 3)]
    caption = "In the order in which they were tried, on one or two of the search's own seeds. These figures are noisy."
    table = Table("", "Every trial", caption, header, rows, spans, labels=2, folded=True)
    notes = [Notes("Notes of the runs", summary["notes"])] if summary["notes"] else []
    text = "It changes one choice of its best attack at a time, and judges each change by short runs."
    return Section("search", "The search", text, [table, *notes], {"trials": summary["trials"]})
