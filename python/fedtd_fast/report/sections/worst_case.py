"""The defenses ranked by their worst case, in a study of attacks against defenses."""

from fedtd_fast.report import doubts, labels, plotting, tables
from fedtd_fast.report.document import Entry, Notes, Section, Table
from fedtd_fast.report.estimates import MEANINGS
from fedtd_fast.report.grid import Grid
from fedtd_fast.report.ranking import Ranking, Standing, rank


def worst_case(grid: Grid, painter: plotting.Painter) -> Section:
    ranking = rank(grid)
    section = Section("worst-case", "Worst case", explanation(ranking))
    for name, title, caption, standings in (
        ("ranking", "Defenses by their worst case", "In percent.", ranking.ranked),
        ("ranking-controls", "Controls", "FedAvg is no defense, and the oracle knows who attacks.", ranking.controls),
    ):
        if standings:
            rows, remarks = [entries(ranking, at) for at in standings], doubts.lines([at.worst for at in standings])
            table = Table(name, title, "", header(ranking), rows, labels=3, remarks=remarks)
            section.blocks += tables.fitted(tables.with_counts(table, caption))
    if section.blocks:
        section.data["ranking"] = [standing.row() for standing in ranking.ranked + ranking.controls]
    if ranking.notes:
        section.blocks.append(Notes("How far to trust the order", ranking.notes))
    return section


def explanation(ranking: Ranking) -> str:
    metric = ranking.shown[0]
    return (
        f"Each defense is shown under the attack, of {labels.joined(ranking.attacks)}, that leaves it the "
        f"{'lowest' if metric.sign > 0 else 'highest'} {metric.in_text}. {MEANINGS[metric]} "
        "Other attacks may do more harm."
    )


def header(ranking: Ranking) -> list[str]:
    figures = [*(metric.title for metric in ranking.shown), f"Δ {ranking.attack_metric.in_text} from no defense"]
    return ["Rank", "Defense", "Worst attack", *figures, "Accuracy, no attack"]


def entries(ranking: Ranking, standing: Standing) -> list[Entry]:
    group = standing.worst
    names = (str(standing.rank or labels.ABSENT), standing.method, group.level("attack"))
    figures = [Entry.of(group.mean(metric)) for metric in ranking.shown]
    figures += [Entry.of(standing.change(ranking.attack_metric), signed=True), Entry.of(standing.clean_accuracy)]
    return [*map(Entry, names), *tables.flagged(figures, group)]
