"""The tables on the guard's page, from guard.csv. Each figure is a mean over the seeds."""

from collections.abc import Callable, Iterable

import pandas

from docs.results.record import recorded
from docs.results.tables import GRAPHS, PARTITIONS, Rows, joined

GUARD, CLEAN, PLAIN, MANY = "fedtd-guard", "no attack", "mean update", "1,000 clients"
OTHER_GRAPHS = {"citeseer": "CiteSeer", "actor": "Actor"}
ATTACHED = ("four edges", "late push")
PATTERNS = (PLAIN, "shared, lying", "one each, lying", "split, lying")
SETTINGS = {"no jury or cap": "No jury, no cap", GUARD: "The defaults", "stricter": "`leeway=0.4`, `own_votes=2`"}


def worst(runs: pandas.DataFrame, threats: Iterable[str], defense: str = GUARD) -> pandas.Series:
    """Of one graph and partition: each score under whichever of these threats makes it worst."""
    found = runs[(runs.defense == defense) & runs.threat.isin(threats)].groupby("threat").mean(numeric_only=True)
    return found.min().drop("attack_success").combine_first(found.max())


def attached() -> Rows:
    def cells(runs: pandas.DataFrame) -> list[list[float]]:
        found = worst(runs, ATTACHED)
        accuracies = [worst(runs, [CLEAN], defense).accuracy for defense in (GUARD, "fedavg")]
        return [accuracies, [found.attack_success], [100 - found.certified_failure_rate]]

    yield ["", "Unattacked accuracy: guard / FedAvg", "Worst success", "Proved bound"]
    yield from _by_graph(cells)


def own_features() -> Rows:
    def cells(runs: pandas.DataFrame) -> list[list[float]]:
        groups = PATTERNS, ["twice as long"], ["spear"]
        pairs = [pandas.DataFrame([worst(runs, threats), worst(runs, threats, "oracle")]) for threats in groups]
        return [*([*pair.attack_success] for pair in pairs), [*pairs[0].accuracy], [*pairs[0].target_recall]]

    yield ["Guard / oracle", "Random patterns", "Twice as long", "`spear`", "Lowest accuracy", "Lowest recall"]
    yield from _by_graph(cells)


def trade() -> Rows:
    runs = recorded("guard")
    runs = runs[runs.dataset.isin(runs.dataset[runs.defense == "stricter"])]
    found = runs.groupby(["defense", "threat", "partition"]).mean(numeric_only=True)
    yield ["IID / Louvain", "Unattacked accuracy", "Success of `own-features` with the mean update"]
    for defense, label in SETTINGS.items():
        yield [label, joined(found.accuracy[defense, CLEAN]), joined(found.attack_success[defense, PLAIN])]


def many_clients() -> Rows:
    yield ["", "Accuracy", "Success", "By seed"]
    for defense, runs in recorded("guard").query("threat == @MANY").groupby("defense"):
        means = (joined([runs[score].mean()]) for score in ("accuracy", "attack_success"))
        yield [f"`{defense}`", *means, joined(runs.attack_success)]


def _by_graph(cells: Callable[[pandas.DataFrame], list[list[float]]]) -> Rows:
    runs = recorded("guard").groupby(["dataset", "partition"])
    for graphs in (GRAPHS, OTHER_GRAPHS):
        for partition, split in PARTITIONS.items():
            rows = {f"{name}, {split}": cells(runs.get_group((graph, partition))) for graph, name in graphs.items()}
            if graphs is GRAPHS:
                columns = zip(*rows.values(), strict=True)
                rows[f"**Mean, {split}**"] = [[*pandas.DataFrame(column).mean()] for column in columns]
            yield from ([label, *map(joined, row)] for label, row in rows.items())
