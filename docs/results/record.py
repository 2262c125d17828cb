"""Adds a study's finished cells to the CSV file of that name, in place of any that it has already:

fedtd study docs/results/runs.toml --out results/runs
python docs/results/record.py runs results/runs
python -m docs.generate

`guard` takes `guard-results`, `noniid` takes `noniid-cpu` and `noniid-loan`, and `audits` takes folders of audits.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas

from fedtd_fast.report.published import PARTITION_SETTINGS
from fedtd_fast.studies.results import SavedCell, SavedStudy, open_study

Row = dict[str, Any]
FOLDER = Path(__file__).parent


def published_partition(_: SavedStudy, cell: SavedCell) -> Row:
    assert cell.result
    config = cell.result["config"]
    setting = PARTITION_SETTINGS.get(config["partition"])
    return {"partition": f"{config['partition']} {config['set'][f'partition.{setting}']:g}"} if setting else {}


@dataclass(frozen=True)
class Records:
    """The columns that name a run, those of its scores, and any that must be worked out."""

    key: tuple[str, ...]
    scores: tuple[str, ...]
    derived: Callable[[SavedStudy, SavedCell], Row] = lambda *_: {}

    def row(self, study: SavedStudy, cell: SavedCell) -> Row:
        assert cell.result
        known = cell.result | cell.result["config"] | cell.axes
        return {name: known[name] for name in (*self.key, *self.scores)} | self.derived(study, cell)

    def rows(self, folder: str) -> list[Row]:
        study = open_study(folder)
        return [self.row(study, cell) for cell in study.cells if cell.result]

    def add(self, folders: list[str], path: Path) -> None:
        new = pandas.DataFrame(row for folder in folders for row in self.rows(folder))
        old = pandas.read_csv(path) if path.exists() else None
        runs = pandas.concat([old, new]).drop_duplicates([*self.key], keep="last").sort_values([*self.key])
        runs.to_csv(path, index=False, float_format="%.2f", lineterminator="\n")


class Audits(Records):
    """A row for each audit."""

    def rows(self, folder: str) -> list[Row]:
        audit = json.loads(Path(folder, "audit.json").read_text(encoding="utf-8"))
        backdoor, poisoning, accuracy = (audit["worst"][goal] for goal in ("backdoor", "poisoning", "accuracy"))
        known = {"partition": "iid"} | backdoor["config"] | backdoor
        low, high = poisoning["interval"]["poisoning"]
        return [
            {name: known[name] for name in (*self.key, *self.scores)}
            | {"poisoning": poisoning["poisoning"], "least": low, "most": high, "is_stealthy": poisoning["counts"]}
            | {"lowest_accuracy": accuracy["accuracy"], "clean_accuracy": audit["no_attack"]["accuracy"]}
            | {"breaks_at": audit["breaking_point"]["attackers"], "seeds": len(audit["seeds"])}
        ]


RECORDS = {
    "audits": Audits(
        ("dataset", "partition", "defense"), ("attack", "attack_success", "oracle_attack_success", "counts")
    ),
    "runs": Records(
        ("change", "dataset", "partition", "defense", "seed"), ("accuracy", "failure_rate", "attacker_weight")
    ),
    "guard": Records(
        ("threat", "dataset", "partition", "defense", "seed"),
        ("accuracy", "attack_success", "certified_failure_rate", "target_recall"),
    ),
    "noniid": Records(
        ("dataset", "partition", "defense"), ("rounds", "accuracy", "attack_success", "tpr", "tnr"), published_partition
    ),
}


def recorded(name: str) -> pandas.DataFrame:
    return pandas.read_csv(FOLDER / f"{name}.csv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=RECORDS)
    parser.add_argument("folders", nargs="+")
    given = parser.parse_args()
    RECORDS[given.name].add(given.folders, FOLDER / f"{given.name}.csv")
