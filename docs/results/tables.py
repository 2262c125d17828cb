"""The docs' tables of FedTD's runs, from runs.csv. Each function gives the header, and then the rows.

Figures that stand side by side are means over the same graphs and seeds.
"""

import functools
import tomllib
from collections.abc import Iterable, Iterator, Sequence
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
RIVALS = [name for name in max((grid.get("defense", []) for grid in GRIDS), key=len) if name not in NAMES]
# The rows of the main tables and of the figure, each with its change and its defense.
MAIN = {name: (UNCHANGED, name) for name in (*NAMES, *RIVALS)} | {
    "fedtd, γ = 8": ("γ = 8", "fedtd"),
    "fedavg, no norm": ("no norm", "fedavg"),
    "fedtd, no norm": ("no norm", "fedtd"),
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
    yield ["", "FedAvg's accuracy", "FedTD's accuracy", "Gain in B", "Gain with γ = 8", "Attackers' weight"]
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


def ranked() -> list[str]:
    """The main tables' rows, from the highest mean B to the lowest."""
    scores = {
        label: means(matched([change], [defense]), "defense").B.mean() for label, (change, defense) in MAIN.items()
    }
    return sorted(scores, key=scores.__getitem__, reverse=True)


def main(partition: str) -> Rows:
    published = _published().query("partition == @partition").groupby("defense").balanced.mean()
    yield ["Defense", *GRAPHS.values(), "Mean B", "Published"]
    for label in ranked():
        change, defense = MAIN[label]
        cells = means(matched([change], [defense], partition=partition), "dataset")
        paper = shown(published[defense]) if change == UNCHANGED and defense in published else ""
        pairs = (joined(cells.loc[dataset, PAIR]) for dataset in GRAPHS)
        yield [label.replace(defense, f"`{defense}`"), *pairs, shown(cells.B.mean()), paper]


def variants() -> Rows:
    yield ["Change", *NAMES.values(), "Attackers' weight under FedTD"]
    for change in _changes(["10% attackers"]):
        found = means(matched([change], [*NAMES]), "defense", "partition")
        yield [change, *(joined(found.B[name]) for name in NAMES), joined(found.attacker_weight["fedtd"])]


def own(*first: str) -> Rows:
    """FedTD under each change of the grids whose first changes start so, as differences from its defaults."""
    scores = {"accuracy": "Accuracy", "failure_rate": "Failure rate", "attacker_weight": "Attackers' weight"}
    yield ["Change", *scores.values()]
    for change in _changes(first):
        runs = matched([change, UNCHANGED], ["fedtd"])
        found = means(runs, "change", "partition")
        gaps = found.loc[change] - found.loc[UNCHANGED]
        yield [change, *(joined(gaps[name], "+") for name in scores)]


def listed(*first: str) -> Rows:
    """Every run of the grids whose first changes start so, as a mean over its seeds."""
    runs = _runs()[_runs().change.isin([*_changes(first)])]
    found = runs.groupby(["change", "dataset", "partition", "defense"])[PAIR].mean().dropna(axis=1)
    yield ["", *("Accuracy", "Failure rate")[: found.shape[1]]]
    for (change, dataset, partition, defense), scores in found.iterrows():
        yield [f"`{defense}` on {GRAPHS[dataset]}, {PARTITIONS[partition]}: {change}", *map(shown, scores)]


def _published() -> pandas.DataFrame:
    return pandas.read_csv(PUBLISHED).query("table in (1, 2)")


def _changes(starts: Sequence[str]) -> Iterator[str]:
    labels = [[level["label"] for level in grid["change"]] for grid in GRIDS if "change" in grid]
    for start in starts:
        yield from next(of_grid for of_grid in labels if of_grid[0].startswith(start))


def _graphs(runs: pandas.DataFrame) -> str:
    return ", ".join(graph for dataset, graph in GRAPHS.items() if dataset in set(runs.dataset))


def joined(values: Iterable[float], sign: str = "") -> str:
    return " / ".join(shown(value, sign) for value in values)


def shown(value: float, sign: str = "") -> str:
    return f"{value:{sign}z.1f}".replace("-", "−")
