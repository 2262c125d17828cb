"""Every group's verdict in full, and the recall of each class that it rests on."""

from fedtd_fast.evaluation.verdicts import BACKDOOR_LIMIT, RARE_RECALL_LIMIT, RARITY
from fedtd_fast.report import doubts, estimates, plotting, tables
from fedtd_fast.report.document import Entry, Section, Table
from fedtd_fast.report.grid import Grid, grouped

ROWS_UNFOLDED = 12
RULES = f"""
    A model has learned if it clearly beats both guessing and its own untrained weights. It misses the rare class if it
    finds under {RARE_RECALL_LIMIT:g}% of the classes that are at most 1/{RARITY} of the others' mean size. An attack
    works if its trigger turns {BACKDOOR_LIMIT:g}% of the inputs that would not get the attacker's label without it, and
    the trigger fools a clean model if it does so under the oracle. A cell whose model or attack failed is set in grey,
    and is never bold, ranked or called best."""


def verdicts(grid: Grid, painter: plotting.Painter) -> Section:
    rows = [
        [*map(Entry, (doubts.full_name(group), at.model, at.attack)), Entry(at.trigger) if at.trigger else Entry()]
        for group in grid.by_scenario()
        if (at := group.findings)
    ]
    header, folded = ["Cell", "Model", "Attack", "Trigger"], len(rows) > ROWS_UNFOLDED
    table = Table("verdicts", "Verdict of each cell", "Over its seeds.", header, rows, labels=4, folded=folded)
    return Section("verdicts", "Verdicts", " ".join(RULES.split()), [table] if rows else [])


def recall_by_class(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("classes", "Recall by class", "The share of each class's clean test data that gets its label.")
    if not (grid.uneven or estimates.CLASS_RECALL in grid.chosen):
        return section
    by_classes = grouped(grid.groups, lambda group: tuple(group.result.get("class_names") or ()))
    for number, (names, groups) in enumerate(by_classes.items(), 1):
        section.blocks += tables.pivot(
            grid,
            [*map(estimates.recall_of, names)],
            lambda group, metric: Entry.of(group.mean(metric)),
            name=f"recall-{number}",
            title="Recall",
            caption="In percent, with a column for each class.",
            folded=bool(section.blocks),
            groups=groups,
        )
    return section
