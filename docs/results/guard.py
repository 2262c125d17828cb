"""The tables on the guard's page, from guard.csv."""

import tomllib

import pandas

from docs.results.record import recorded
from docs.results.tables import GRAPHS, PARTITIONS, Rows, joined, means, shown
from fedtd_fast.studies import PRESETS

GUARD = "fedtd-guard"
OTHER_GRAPHS = {"citeseer": "CiteSeer", "actor": "Actor"}
# Those in which three attackers attach a trigger, against the guard's defaults.
ATTACHED = (
    *("learned", "quiet", "colluding", "adaptive", "four edges", "pushed"),
    *("covert four edges", "covert push", "late covert push"),
)
PAIR = ["accuracy", "failure_rate"]


def cells() -> Rows:
    yield [
        *("", "No attack: guard / FedAvg", "At 300 rounds", "`no-edges`"),
        *("Worst attached", "Its certified rate", "`own-features`", "Its change in recall"),
    ]
    runs = recorded("guard")
    for graphs in (GRAPHS, OTHER_GRAPHS):
        found = {
            f"{graph}, {split}": _cell(runs[(runs.dataset == dataset) & (runs.partition == partition)])
            for dataset, graph in graphs.items()
            for partition, split in PARTITIONS.items()
        }
        yield from ([label, *_texts(cell)] for label, cell in found.items())
        if graphs is GRAPHS:
            yield ["**Mean**", *_texts(pandas.DataFrame(found).mean(axis=1))]


def attackers(*datasets: str) -> Rows:
    """Seed 0 of `guard-attackers`, as means over the graphs."""
    yield ["Threat", *PARTITIONS.values(), "Attackers left out"]
    runs = recorded("guard").query("seed == 0 and dataset in @datasets")
    found = means(runs, "threat", "partition")
    for level in tomllib.loads((PRESETS / "guard-attackers.toml").read_text(encoding="utf-8"))["grid"]["threat"]:
        own = found.loc[level["label"]]
        yield [level["label"], *(joined(own.loc[name, PAIR]) for name in PARTITIONS), joined(own.tpr)]


def worst_attached(runs: pandas.DataFrame) -> pandas.Series:
    """The mean scores under the threat with the lowest mean B, of those that were run with every seed."""
    threats = runs[runs.threat.isin(ATTACHED)].groupby("threat")
    scores = threats.mean(numeric_only=True)[threats.size() == runs.seed.nunique()]
    return scores.loc[scores[PAIR].sum(axis=1).idxmin()]


def _cell(runs: pandas.DataFrame) -> pandas.Series:
    found = runs.groupby(["threat", "rounds", "defense"]).mean(numeric_only=True)
    clean, own, worst = found.loc["no attack"], found.loc["own features", 100, GUARD], worst_attached(runs)
    return pandas.Series(
        {
            **{f"{name} {rounds}": score for (rounds, name), score in clean.accuracy.items()},
            "no-edges": runs.accuracy[runs.defense == "no-edges"].mean(),
            **{f"worst {name}": worst[name] for name in (*PAIR, "certified_failure_rate")},
            **{f"own {name}": own[name] for name in PAIR},
            "recall": own.target_recall - clean.target_recall[100, GUARD],
        }
    )


def _texts(cell: pandas.Series) -> list[str]:
    return [
        *(joined(cell[[f"{GUARD} {rounds}", f"fedavg {rounds}"]]) for rounds in (100, 300)),
        "" if pandas.isna(cell["no-edges"]) else shown(cell["no-edges"]),
        joined(cell[[f"worst {name}" for name in PAIR]]),
        shown(cell["worst certified_failure_rate"]),
        joined(cell[[f"own {name}" for name in PAIR]]),
        shown(cell.recall, "+"),
    ]
