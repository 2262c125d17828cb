"""Adds a study's finished cells to the CSV file of that name, in place of any that it has already:

fedtd study docs/results/runs.toml --out results/runs
python docs/results/record.py runs results/runs
python -m docs.generate

`guard` takes `guard-results` and `guard-attackers`, and `noniid` takes `noniid-cpu` and `noniid-loan`.
"""

import argparse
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

    def add(self, folders: list[str], path: Path) -> None:
        studies = map(open_study, folders)
        new = pandas.DataFrame(self.row(study, cell) for study in studies for cell in study.cells if cell.result)
        old = pandas.read_csv(path) if path.exists() else None
        runs = pandas.concat([old, new]).drop_duplicates([*self.key], keep="last").sort_values([*self.key])
        runs.to_csv(path, index=False, float_format="%.2f", lineterminator="\n")


RECORDS = {
    "runs": Records(
        ("change", "dataset", "partition", "defense", "seed"), ("accuracy", "failure_rate", "attacker_weight")
    ),
    "guard": Records(
        ("threat", "dataset", "partition", "defense", "rounds", "seed"),
        ("accuracy", "failure_rate", "certified_failure_rate", "target_recall", "tpr", "tnr"),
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
