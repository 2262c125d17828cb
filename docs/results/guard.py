"""The table on the guard's page, from guard.csv."""

import pandas

from docs.results.record import recorded
from docs.results.tables import GRAPHS, PARTITIONS, Rows, joined

GUARD = "fedtd-guard"
OTHER_GRAPHS = {"citeseer": "CiteSeer", "actor": "Actor"}
ATTACHED = ("four edges", "late push")
COLUMNS = {
    "No attack: accuracy / FedAvg's": ["accuracy", "fedavg accuracy"],
    "Attached: worst success / proved bound": ["attached", "bound"],
    "Own features: worst success / plain / oracle's": ["worst", "plain", "oracle success"],
    "Lowest accuracy / oracle's": ["lowest accuracy", "oracle accuracy"],
    "Lowest recall / oracle's": ["lowest recall", "oracle recall"],
}


def cells() -> Rows:
    yield ["", *COLUMNS]
    runs = recorded("guard")
    for graphs in (GRAPHS, OTHER_GRAPHS):
        for partition, split in PARTITIONS.items():
            found = {
                f"{graph}, {split}": worst_cases(runs[(runs.dataset == dataset) & (runs.partition == partition)])
                for dataset, graph in graphs.items()
            }
            if graphs is GRAPHS:
                found[f"**Mean, {split}**"] = pandas.DataFrame(found).mean(axis=1)
            yield from ([label, *(joined(cell[names]) for names in COLUMNS.values())] for label, cell in found.items())


def worst_cases(runs: pandas.DataFrame) -> pandas.Series:
    """Of one graph and partition. Each figure is a mean over the seeds, under the threat that makes it worst."""
    found = runs.groupby(["defense", "threat"]).mean(numeric_only=True)
    guarded, oracle = found.loc[GUARD], found.loc["oracle", "plain"]
    attached, own = guarded.loc[list(ATTACHED)], guarded.drop([*ATTACHED, "no attack"])
    return pandas.Series(
        {
            "accuracy": guarded.accuracy["no attack"],
            "fedavg accuracy": found.accuracy["fedavg", "no attack"],
            "attached": attached.attack_success.max(),
            "bound": 100 - attached.certified_failure_rate.min(),
            "worst": own.attack_success.max(),
            "plain": own.attack_success["plain"],
            "oracle success": oracle.attack_success,
            "lowest accuracy": own.accuracy.min(),
            "oracle accuracy": oracle.accuracy,
            "lowest recall": own.target_recall.min(),
            "oracle recall": oracle.target_recall,
        }
    )
