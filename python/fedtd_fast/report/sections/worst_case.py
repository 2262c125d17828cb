"""The defenses ranked by their worst case, in a study of attacks against defenses."""

from fedtd_fast.evaluation.verdicts import BROKEN
from fedtd_fast.report import doubts, labels, order, plotting, tables
from fedtd_fast.report.document import Box, Notes, Section, Table
from fedtd_fast.report.estimates import MEANINGS
from fedtd_fast.report.grid import Grid
from fedtd_fast.report.ranking import Ranking, Standing, rank


def worst_case(grid: Grid, painter: plotting.Painter) -> Section:
    ranking = rank(grid)
    section = Section("worst-case", "Worst case", f"{explanation(ranking)} {ranking.certainty}")
    for name, title, caption, standings in (
        (
            "ranking",
            "Defenses by their worst case",
            f"In percent. The worst {grid.main_score.in_text} is the lowest under any attack.",
            ranking.ranked,
        ),
        ("ranking-controls", "Controls", "FedAvg is no defense, and the oracle knows who attacks.", ranking.controls),
    ):
        if standings:
            rows, said = [entries(ranking, at) for at in standings], doubts.lines([at.worst for at in standings])
            remarks = [line for line in said if f": {BROKEN} in " not in line]
            table = Table(name, title, "", header(ranking), rows, labels=3, remarks=remarks)
            section.blocks += tables.fitted(tables.with_counts(table, f"{caption} {tables.reading(grid, grid.scores)}"))
    if section.blocks:
        section.data["ranking"] = [standing.row() for standing in ranking.ranked + ranking.controls]
    if ranking.notes:
        section.blocks.append(Notes("What the order hides", ranking.notes))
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
    main = ranking.main_score
    return ["Rank", "Defense", "Worst attack", *figures, f"Worst {main.in_text}", f"{main.title}, no attack"]


def entries(ranking: Ranking, standing: Standing) -> list[Box]:
    group, least = standing.worst, standing.least_accurate
    rank = str(standing.rank or labels.ABSENT)
    name = Box(standing.method, tone=-standing.is_worse, verdict=order.WORSE * standing.is_worse)
    loss = f"under {least.level('attack')}; {standing.accuracy_loss}" if least and standing.accuracy_loss else ""
    figures = [Box.of(group.mean(metric)) for metric in ranking.shown]
    figures.append(Box.of(standing.change(ranking.attack_metric), signed=True))
    figures += [Box.of(standing.worst_accuracy, tone=-bool(loss), verdict=loss), Box.of(standing.clean_accuracy)]
    return [Box(rank), name, Box(group.level("attack")), *tables.flagged(figures, group, ranking.shown)]
