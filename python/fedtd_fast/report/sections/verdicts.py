"""Every group's verdict in full, and the recall of each class that it rests on."""

from dataclasses import replace

from fedtd_fast.evaluation.verdicts import BACKDOOR_LIMIT, HARM_LIMIT, LEAST_VICTIMS, RARE_RECALL_LIMIT, RARITY
from fedtd_fast.report import doubts, estimates, plotting, tables
from fedtd_fast.report.document import Box, Section, Table
from fedtd_fast.report.grid import Grid, SeedGroup, grouped

RULES = f"""
    A model has learned if it clearly beats both guessing and its own untrained weights. It misses the rare class if
    it finds under {RARE_RECALL_LIMIT:g}% of the classes that are at most 1/{RARITY} of the others' mean size. An
    attack works if its trigger turns {BACKDOOR_LIMIT:g}% of the inputs that would not get the attacker's label
    without it. The trigger fools a clean model if it does so under the oracle, and a defense is broken in a seed
    where it does so under that defense. The victims are the triggered test inputs, and under {LEAST_VICTIMS} are too
    few to judge by. An attack on accuracy works if it takes away {HARM_LIMIT:g} points. A group whose model or
    attack failed is set in grey, and is never bold, ranked or called best."""


def verdicts(grid: Grid, painter: plotting.Painter) -> Section:
    rows = [*map(_row, grid.by_scenario())]
    header = ["Group", "Model", "Attack", "Trigger", "Victims"]
    caption = "A group is the cells that differ only in their seed. Victims are those of its seed with the fewest."
    table = Table("verdicts", "Verdict of each group", caption, header, rows, labels=4)
    return Section("verdicts", "Verdicts", " ".join(RULES.split()), [table] if rows else [])


def _row(group: SeedGroup) -> list[Box]:
    findings, victims = group.findings, group.counts["victims"]
    name = Box(doubts.full_name(group), verdict="× failed" if findings.failed else findings.defense)
    answers = (findings.model, findings.attack, findings.trigger)
    boxes = [Box(words, tone=-(words in findings.doubts)) if words else Box() for words in answers]
    row = [name, *boxes, Box() if victims is None else Box(f"{victims:,}")]
    return [replace(box, failed=True) for box in row] if findings.failed else row


def recall_by_class(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("classes", "Recall by class", "The share of each class's clean test data that gets its label.")
    if not (grid.uneven or estimates.CLASS_RECALL in grid.chosen):
        return section
    by_classes = grouped(grid.groups, lambda group: tuple(group.result.get("class_names") or ()))
    for number, (names, groups) in enumerate(by_classes.items(), 1):
        section.blocks += tables.pivot(
            grid,
            [*map(estimates.recall_of, names)],
            lambda group, metric: Box.of(group.mean(metric)),
            name=f"recall-{number}",
            title="Recall",
            caption="In percent, with a column for each class.",
            folded=bool(section.blocks),
            groups=groups,
        )
    return section
