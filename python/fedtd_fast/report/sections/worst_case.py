"""The defenses ranked by their worst case, in a study of attacks against defenses."""

from fedtd_fast.report import labels, plotting, tables
from fedtd_fast.report.document import Entry, Notes, Section, Table
from fedtd_fast.report.grid import Grid
from fedtd_fast.report.ranking import Ranking, Standing, rank

HEADER = ["Rank", "Defense", "Worst attack", "Balanced score", "Accuracy", "Attack success", "Accuracy, no attack"]


def worst_case(grid: Grid, painter: plotting.Painter) -> Section:
    ranking = rank(grid)
    section = Section("worst-case", "Worst case", explanation(ranking))
    for name, title, caption, standings in (
        ("ranking", "Defenses by their worst case", "In percent.", ranking.ranked),
        ("ranking-controls", "Controls", "FedAvg is no defense, and the oracle knows who attacks.", ranking.controls),
    ):
        if standings:
            table = Table(name, title, "", HEADER, [*map(entries, standings)], labels=3)
            section.blocks.append(tables.with_counts(table, caption))
    if section.blocks:
        section.data["ranking"] = [standing.row() for standing in ranking.ranked + ranking.controls]
    if ranking.notes:
        section.blocks.append(Notes("How far to trust the order", ranking.notes))
    return section


def explanation(ranking: Ranking) -> str:
    return (
        f"Each defense is shown under the attack, of {labels.joined(ranking.attacks)}, that leaves it the lowest "
        "balanced score: the mean of accuracy and 100 − attack success. Other attacks may do more harm."
    )


def entries(standing: Standing) -> list[Entry]:
    names = (str(standing.rank or labels.ABSENT), standing.method, standing.worst.level("attack"))
    return [*map(Entry, names), *map(Entry.of, standing.figures.values())]
