"""The two papers' own figures, and the runs that each may be set beside.

papers/*.csv hold their tables under our names for datasets and methods. A blank is a value that the table lacks.
"""

import csv
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedtd_fast.attacks import ATTACKS_BY_KIND
from fedtd_fast.report.estimates import Metric
from fedtd_fast.report.grid import SeedGroup

KEY = ("dataset", "partition", "attack", "malicious", "model", "defense")
PARTITION_SETTINGS = {"dirichlet": "alpha", "quantity": "alpha", "classes": "classes", "noise": "sigma"}
# FedTD's B is sometimes rounded from unrounded A and R, so small gaps are no fault.
B_TOLERANCE = 0.1


@dataclass(frozen=True)
class Value:
    """`doubt` says why this one value should not be trusted, if there is a reason."""

    paper: "Paper"
    table: str
    value: float
    doubt: str | None


@dataclass(frozen=True, eq=False)
class Paper:
    """`requires` holds the settings that the paper varies in other studies than its tables, with their values there.

    `method` is the defense that it proposes, and `reading` says what its attack success counts.
    """

    name: str
    credit: str
    caveat: str
    method: str | None
    reading: str
    requires: dict[str, tuple[Any, ...]]
    doubt: Callable[[dict[str, str], str], str | None]


def _fedtd_doubt(row: dict[str, str], metric: str) -> str | None:
    if row["table"] in ("13", "14", "15"):
        return "Tables 13, 14 and 15 equal Tables 9, 10 and 11 plus a constant in every cell."
    gap = (float(row["accuracy"]) + float(row["failure_rate"])) / 2 - float(row["balanced"])
    if round(abs(gap), 3) >= B_TOLERANCE:
        return "In 18 rows of the paper, B is not (A + R)/2, so one of the three is wrong."
    return None


def _noniid_doubt(row: dict[str, str], metric: str) -> str | None:
    dataset, partition = row["dataset"], row["partition"]
    if (dataset, partition) == ("cinic10", "noise 0.1"):
        return (
            "CINIC-10 under Gau(0.1) repeats the IID figures digit for digit for five defenses, and the study's code "
            "adds no noise to that dataset. FLAME misses the accuracy rule in both rows by 0.03 points or less."
        )
    if (row["table"], partition, row["defense"]) == ("V", "dirichlet 0.1", "flshield"):
        return "FLShield's rates under Dir(0.1) imply 12.7 rejections a round, where the method makes 12."
    if dataset == "cifar100" and metric == "accuracy":
        return "CIFAR-100's IID accuracy (67.6) nearly equals CIFAR-10's (69.3), which suggests an unreported recipe."
    if dataset == "cifar10" and partition in ("classes 1", "classes 2"):
        return "CIFAR-10's accuracy is 24 to 36 under #C=2 and about 10 under #C=1: those models have barely learned."
    if dataset == "loan" and metric == "attack_success":
        return "On LOAN the study's code counts rows of the target class as successes, and we leave them out."
    return None


PAPERS = (
    Paper(
        "fedtd",
        "“Topology- and Distribution-Aware Backdoor Defense Against Federated Graph Learning” (anonymous submission).",
        "It states neither the number of clients nor the number of rounds, and it chose every method's settings by "
        "grid search. It has no oracle. Learned triggers can fool a model that no attacker touched, so read each "
        "failure rate beside our oracle's.",
        "fedtd",
        "As in the paper, the failure rate and the balanced score here count victims that truly have the target class, "
        "whatever the other tables count.",
        {"participation": (1,), "partition.overlap": (0,), "attack.report": ("honest",)}
        | {f"defense.{part}": (True,) for part in ("topology", "energies", "esc", "homophily")},
        _fedtd_doubt,
    ),
    Paper(
        "noniid",
        "Ye et al., “Breaking the Illusion: A Critical Study of Backdoor Defense in Federated Learning With Non-IID "
        "Data”, IEEE TIFS, doi 10.1109/TIFS.2025.3643155.",
        "It gives no round counts, repeats or error bars. Its figures come from its own versions of the defenses, "
        "which are ours under defense.variant=study.",
        None,
        "Our attack success here leaves out inputs of the target class.",
        {"attack.poison_rate": (0.2,), "attack.epochs": (None, 3), "attack.extra_poisoned": (1, 2)}
        | {"partition.overlap": (0,)}
        | {"data.split": ("digits",), "data.digits": (True,), "data.file": ("loan.csv",)},
        _noniid_doubt,
    ),
)


def published(group: SeedGroup) -> dict[str, Value]:
    """By metric, the values whose dataset, partition, attack, attackers' share, model and defense are the group's."""
    config = group.config
    partition = config["partition"]
    if partition in PARTITION_SETTINGS:
        partition += f" {config[f'partition.{PARTITION_SETTINGS[partition]}']:g}"
    key = config | {"partition": partition, "malicious": f"{config['malicious']:g}"}
    return {
        metric: value
        for metric, value in _values().get(tuple(key[name] for name in KEY), {}).items()
        if group.attacked and _is_like(group, value.paper)
    }


def _is_like(group: SeedGroup, paper: Paper) -> bool:
    """Beside what the paper `requires`, the attack must be left as it is: its defaults are the papers'."""
    config = group.config
    if not all(config.get(name, ok[0]) in ok for name, ok in paper.requires.items()):
        return False
    asked = {name for name in group.options if name.startswith("attack.")} - {*paper.requires, "attack.count_target"}
    if (config.get("attack.last_round") or math.inf) >= config["rounds"]:
        asked -= {"attack.last_round"}
    if not asked:
        return True
    attack = ATTACKS_BY_KIND[group.result["kind"]].load(config["attack"])
    return all(config[name] == getattr(attack, name.partition(".")[2], None) for name in asked)


@dataclass(frozen=True)
class AsPublished(Metric):
    """Read as the papers read it, whatever the run's `attack.count_target`: on nodes with the target class."""

    def value(self, scores: Mapping[str, Any]) -> float | None:
        counted = f"attack_success_{'with' if scores['kind'] == 'graph' else 'without'}_target"
        if (success := scores.get(counted)) is None or scores["accuracy"] is None:
            return super().value(scores)
        rates = {"attack_success": success, "failure_rate": 100 - success}
        return super().value({**scores, **rates, "balanced": (scores["accuracy"] + 100 - success) / 2})


@functools.cache
def _values() -> dict[tuple[str, ...], dict[str, Value]]:
    """A value that several tables print, always alike, is credited to the first."""
    values: dict[tuple[str, ...], dict[str, Value]] = {}
    for paper in PAPERS:
        text = (Path(__file__).parent / "papers" / f"{paper.name}.csv").read_text(encoding="utf-8")
        for row in csv.DictReader(text.splitlines()):
            known = values.setdefault(tuple(row[name] for name in KEY), {})
            for metric in (name for name in row if row[name] and name not in ("table", *KEY)):
                known.setdefault(metric, Value(paper, row["table"], float(row[metric]), paper.doubt(row, metric)))
    return values
