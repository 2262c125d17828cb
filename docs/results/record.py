"""Adds a study's finished cells to runs.csv, in place of any that it has already:

fedtd study docs/results/runs.toml --out results/runs
python docs/results/record.py results/runs
python -m docs.generate

With --times, it writes times.csv instead, from a run of `fedtd-time` on an idle machine.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas

from fedtd_fast.studies.results import SavedCell, SavedStudy, open_study

RUNS = Path(__file__).with_name("runs.csv")
TIMES = RUNS.with_name("times.csv")
KEY = ["change", "dataset", "partition", "defense", "seed"]
SCORES = ["accuracy", "failure_rate", "attacker_weight", "target_recall"]
EARLY_ROUNDS = (10, 30)


def row_of(study: SavedStudy, cell: SavedCell) -> dict[str, Any]:
    assert cell.result
    history = {record["round"]: record for record in study.details(cell)["history"]}
    early = {f"{name}_{number}": history[number].get(name) for number in EARLY_ROUNDS for name in SCORES[:2]}
    return {name: cell.axes[name] for name in KEY} | {name: cell.result[name] for name in SCORES} | early


def record(folders: list[str]) -> None:
    studies = [open_study(folder) for folder in folders]
    new = pandas.DataFrame(row_of(study, cell) for study in studies for cell in study.cells if cell.result)
    old = pandas.read_csv(RUNS) if RUNS.exists() else None
    runs = pandas.concat([old, new]).drop_duplicates(KEY, keep="last").sort_values(KEY)
    runs.to_csv(RUNS, index=False, float_format="%.2f", lineterminator="\n")


def record_times(folders: list[str]) -> None:
    rows = (
        {name: cell.axes[name] for name in ("dataset", "defense", "seed")}
        | {"seconds_per_round": cell.result["seconds_per_round"]}
        for folder in folders
        for cell in open_study(folder).cells
        if cell.result
    )
    pandas.DataFrame(rows).to_csv(TIMES, index=False, float_format="%.4f", lineterminator="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--times", action="store_true")
    given = parser.parse_args()
    (record_times if given.times else record)(given.folders)
