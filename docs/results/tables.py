"""The docs' tables of FedTD's runs, from runs.csv. Each function gives the header, and then the rows.

Figures that stand side by side are means over the same graphs and seeds, and the table says how many those are.
"""

import functools
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas

import fedtd_fast
from docs.results.record import EARLY_ROUNDS, FOLDER, recorded

Rows = Iterator[list[str]]
GRAPHS = {"cora": "Cora", "pubmed": "PubMed", "cs": "CS", "physics": "Physics", "photo": "Photo"}
PARTITIONS = {"iid": "IID", "louvain": "Louvain"}
NAMES = {"fedavg": "FedAvg", "fedtge": "FedTGE", "fedtd": "FedTD", "oracle": "Oracle"}
UNCHANGED = "nothing"
GRIDS = tomllib.loads((FOLDER / "runs.toml").read_text(encoding="utf-8"))["grid"]
DEFENSES = GRIDS[0]["defense"]
PUBLISHED = Path(fedtd_fast.__file__).parent / "report" / "papers" / "fedtd.csv"


@functools.cache
def _runs() -> pandas.DataFrame:
    runs = recorded("runs")
    for when in ("", *(f"_{number}" for number in EARLY_ROUNDS)):
        runs[f"B{when}"] = (runs[f"accuracy{when}"] + runs[f"failure_rate{when}"]) / 2
    return runs


def matched(changes: Sequence[str], defenses: Sequence[str], **fixed: str) -> pandas.DataFrame:
    """Those runs, on the graphs and seeds for which none is missing."""
    runs = _runs()[_runs().change.isin(changes) & _runs().defense.isin(defenses)]
    for name, value in fixed.items():
        runs = runs[runs[name] == value]
    planned = next(grid for grid in GRIDS if changes[0] in (level["label"] for level in grid["change"]))
    partitions = 1 if "partition" in fixed else len((GRIDS[0] | planned)["partition"])
    needed = len(changes) * len(defenses) * partitions
    return runs[runs.groupby(["dataset", "seed"]).change.transform("size") == needed]


def means(runs: pandas.DataFrame, *by: str) -> pandas.DataFrame:
    """Each graph counts once, however many seeds it has."""
    each = runs.groupby(list(dict.fromkeys([*by, "dataset"]))).mean(numeric_only=True)
    return each.groupby(list(by)).mean()


def trade() -> Rows:
    yield [
        *("", "One client", "FedAvg", "FedTD"),
        *("FedTD's gain in B", "The oracle's", "Attackers' weight", "Change in recall"),
    ]
    attacked = means(matched([UNCHANGED], ["fedavg", "fedtd", "oracle"]), "dataset", "partition", "defense")
    clean = means(matched(["no attack"], ["fedavg", "fedtd"]), "dataset", "partition", "defense")
    alone = means(matched(["one client"], ["fedavg"]), "dataset").accuracy
    rows = {}
    for dataset, graph in GRAPHS.items():
        for partition, split in PARTITIONS.items():
            under, without = attacked.loc[dataset, partition], clean.loc[dataset, partition]
            rows[f"{graph}, {split}"] = [
                *(alone[dataset], without.accuracy.fedavg, without.accuracy.fedtd),
                *(under.B.fedtd - under.B.fedavg, under.B.oracle - under.B.fedavg, under.attacker_weight.fedtd),
                under.target_recall.fedtd - without.target_recall.fedavg,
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
    runs = matched([UNCHANGED], DEFENSES, partition=partition)
    cells, overall = means(runs, "defense", "dataset"), means(runs, "defense")
    graphs = [dataset for dataset in GRAPHS if dataset in set(runs.dataset)]
    paper = pandas.read_csv(PUBLISHED).query("table in (1, 2) and partition == @partition and dataset in @graphs")
    published = paper.groupby("defense").balanced.mean()
    yield ["Defense", *(GRAPHS[dataset] for dataset in graphs), "Mean B", "Published"]
    for name in DEFENSES:
        pairs = [joined(cells.loc[name, dataset][["accuracy", "failure_rate"]]) for dataset in graphs]
        yield [f"`{name}`", *pairs, shown(overall.B[name]), shown(published[name]) if name in published else ""]
    yield ["Seeds", *(str(runs[runs.dataset == dataset].seed.nunique()) for dataset in graphs), "", ""]


def variants() -> Rows:
    yield ["Change", "Graphs", "Seeds", *NAMES.values()]
    for change in (level["label"] for grid in GRIDS if grid["defense"] == [*NAMES] for level in grid["change"]):
        if (runs := matched([change], [*NAMES])).empty:
            yield [change, "Not run", *[""] * (1 + len(NAMES))]
            continue
        score = means(runs, "defense", "partition").B
        yield [change, _graphs(runs), _seeds(runs), *(joined(score[name]) for name in NAMES)]


def own(*first: str) -> Rows:
    """FedTD under each change of the grids whose first changes start so, as differences from its defaults."""
    scores = {"accuracy": "Accuracy", "failure_rate": "Failure rate", "attacker_weight": "Attackers' weight"}
    yield ["Change", "Graphs", "Seeds", *scores.values()]
    for change in _changes(first):
        if (runs := matched([change, UNCHANGED], ["fedtd"])).empty:
            yield [change, "Not run", *[""] * (1 + len(scores))]
            continue
        found = means(runs, "change", "partition")
        gaps = found.loc[change] - found.loc[UNCHANGED]
        yield [change, _graphs(runs), _seeds(runs), *(joined(gaps[name], "+") for name in scores)]


def curves(dataset: str) -> Rows:
    defenses = ["fedavg", "dnc", "sageflow", "fedtge", "fedtd", "oracle"]
    found = means(matched([UNCHANGED], defenses, dataset=dataset), "defense", "partition")
    yield ["Round", *(f"`{name}`" for name in defenses)]
    for number, column in [*((number, f"B_{number}") for number in EARLY_ROUNDS), (100, "B")]:
        yield [str(number), *(joined(found[column][name]) for name in defenses)]


def times() -> Rows:
    """Milliseconds a round."""
    found = 1000 * recorded("times").pivot_table("seconds_per_round", "dataset", "defense")
    yield ["", *(f"`{name}`" for name in found)]
    yield from ([GRAPHS[dataset], *(f"{value:,.0f}" for value in row)] for dataset, row in found.iterrows())


def _changes(starts: Sequence[str]) -> Iterator[str]:
    labels = [[level["label"] for level in grid["change"]] for grid in GRIDS]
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
