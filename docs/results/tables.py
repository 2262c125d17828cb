"""The docs' tables of FedTD's runs, from runs.csv. Each function gives the header, and then the rows.

Figures that stand side by side are means over the same graphs and seeds, and the table says how many those are.
"""

import functools
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas

import fedtd_fast
from docs.results.record import FOLDER, recorded

Rows = Iterator[list[str]]
GRAPHS = {"cora": "Cora", "pubmed": "PubMed", "cs": "CS", "physics": "Physics", "photo": "Photo"}
PARTITIONS = {"iid": "IID", "louvain": "Louvain"}
NAMES = {"fedavg": "FedAvg", "fedtd": "FedTD", "oracle": "Oracle"}
UNCHANGED = "nothing"
GRIDS = tomllib.loads((FOLDER / "runs.toml").read_text(encoding="utf-8"))["grid"]
RIVALS = max((grid.get("defense", []) for grid in GRIDS), key=len)
# The rows of the main tables and of the figure, each with its change and its defense.
MAIN = {
    "FedAvg": (UNCHANGED, "fedavg"),
    "FedTD": (UNCHANGED, "fedtd"),
    "FedTD, γ = 8 (our departure)": ("γ = 8", "fedtd"),
    "Oracle": (UNCHANGED, "oracle"),
    "FedAvg, no LayerNorm": ("no norm", "fedavg"),
    "FedTD, no LayerNorm": ("no norm", "fedtd"),
}
PAIR = ["accuracy", "failure_rate"]
PUBLISHED = Path(fedtd_fast.__file__).parent / "report" / "papers" / "fedtd.csv"


@functools.cache
def _runs() -> pandas.DataFrame:
    runs = recorded("runs")
    return runs.assign(B=runs[PAIR].mean(axis=1, skipna=False))


def matched(changes: Sequence[str], defenses: Sequence[str], **fixed: str) -> pandas.DataFrame:
    """Those runs, on the graphs and seeds for which none is missing."""
    runs = _runs()[_runs().change.isin(changes) & _runs().defense.isin(defenses)]
    for name, value in fixed.items():
        runs = runs[runs[name] == value]
    planned = next(grid for grid in GRIDS if changes[0] in (level["label"] for level in grid.get("change", ())))
    partitions = 1 if "partition" in fixed else len((GRIDS[0] | planned)["partition"])
    needed = len(changes) * len(defenses) * partitions
    return runs[runs.groupby(["dataset", "seed"]).change.transform("size") == needed]


def means(runs: pandas.DataFrame, *by: str) -> pandas.DataFrame:
    """Each graph counts once, however many seeds it has."""
    each = runs.groupby(list(dict.fromkeys([*by, "dataset"]))).mean(numeric_only=True)
    return each.groupby(list(by)).mean()


def trade() -> Rows:
    yield ["", "No attack: FedAvg", "No attack: FedTD", "Gain in B", "With γ = 8", "Attackers' weight"]
    attacked = means(matched([UNCHANGED], ["fedavg", "fedtd"]), "dataset", "partition", "defense")
    sharp = means(matched(["γ = 8"], ["fedtd"]), "dataset", "partition").B
    clean = means(matched(["no attack"], ["fedavg", "fedtd"]), "dataset", "partition", "defense").accuracy
    rows = {}
    for dataset, graph in GRAPHS.items():
        for partition, split in PARTITIONS.items():
            under = attacked.loc[dataset, partition]
            rows[f"{graph}, {split}"] = [
                *clean[dataset, partition][["fedavg", "fedtd"]],
                *(score - under.B.fedavg for score in (under.B.fedtd, sharp[dataset, partition])),
                under.attacker_weight.fedtd,
            ]
    rows["**Mean**"] = list(pandas.DataFrame(rows).mean(axis=1))
    yield from ([label, *map(shown, row)] for label, row in rows.items())


def clean(*first: str) -> Rows:
    """Accuracy in the runs without an attack, of the grids whose first changes start so."""
    yield ["", "FedAvg", "FedTD"]
    for change in _changes(first):
        runs = matched([change], ["fedavg", "fedtd"])
        accuracy = means(runs, "defense", "partition").accuracy
        where = f"{_graphs(runs)}, {' / '.join(PARTITIONS[name] for name in accuracy.fedavg.index)}"
        yield [f"{change.removesuffix(', no attack')}: {where}", joined(accuracy.fedavg), joined(accuracy.fedtd)]


def main(partition: str) -> Rows:
    published = _published().query("partition == @partition").groupby("defense").balanced.mean()
    yield ["", *GRAPHS.values(), "Mean B", "Published", "Seeds"]
    for label, (change, defense) in MAIN.items():
        runs = matched([change], [defense], partition=partition)
        cells = means(runs, "dataset")
        paper = shown(published[defense]) if change == UNCHANGED and defense in published else ""
        pairs = (joined(cells.loc[dataset, PAIR]) for dataset in GRAPHS)
        yield [label, *pairs, shown(cells.B.mean()), paper, _seeds(runs)]


def rivals() -> Rows:
    """On Cora, from the best mean B to the worst."""
    runs = matched([UNCHANGED], [*NAMES, *RIVALS])
    cells, published = means(runs, "defense", "partition"), _published().query("dataset == 'cora'")
    yield ["Defense", *PARTITIONS.values(), "Mean B", "Published", "Seeds"]
    for name, score in means(runs, "defense").B.sort_values(ascending=False).items():
        paper = published[published.defense == name].balanced
        pairs = (joined(cells.loc[name, partition][PAIR]) for partition in PARTITIONS)
        yield [f"`{name}`", *pairs, shown(score), shown(paper.mean()) if len(paper) else "", _seeds(runs)]


def variants() -> Rows:
    yield ["Change", "Graphs", "Seeds", *NAMES.values(), "Attackers' weight"]
    for change in _changes(["10% attackers"]):
        runs = matched([change], [*NAMES])
        found = means(runs, "defense", "partition")
        scores = (joined(found.B[name]) for name in NAMES)
        yield [change, _graphs(runs), _seeds(runs), *scores, joined(found.attacker_weight["fedtd"])]


def own(*first: str) -> Rows:
    """FedTD under each change of the grids whose first changes start so, as differences from its defaults."""
    scores = {"accuracy": "Accuracy", "failure_rate": "Failure rate", "attacker_weight": "Attackers' weight"}
    yield ["Change", "Graphs", "Seeds", *scores.values()]
    for change in _changes(first):
        runs = matched([change, UNCHANGED], ["fedtd"])
        found = means(runs, "change", "partition")
        gaps = found.loc[change] - found.loc[UNCHANGED]
        yield [change, _graphs(runs), _seeds(runs), *(joined(gaps[name], "+") for name in scores)]


def _published() -> pandas.DataFrame:
    return pandas.read_csv(PUBLISHED).query("table in (1, 2)")


def _changes(starts: Sequence[str]) -> Iterator[str]:
    labels = [[level["label"] for level in grid["change"]] for grid in GRIDS if "change" in grid]
    for start in starts:
        yield from next(of_grid for of_grid in labels if of_grid[0].startswith(start))


def _graphs(runs: pandas.DataFrame) -> str:
    return ", ".join(graph for dataset, graph in GRAPHS.items() if dataset in set(runs.dataset))


def _seeds(runs: pandas.DataFrame) -> str:
    counts = runs.groupby("dataset").seed.nunique()
    return str(counts.min()) if counts.min() == counts.max() else f"{counts.min()}–{counts.max()}"


def joined(values: pandas.Series, sign: str = "") -> str:
    return " / ".join(shown(value, sign) for value in values)


def shown(value: float, sign: str = "") -> str:
    return f"{value:{sign}z.1f}".replace("-", "−")
