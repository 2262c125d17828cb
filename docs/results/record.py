"""Adds the finished cells of some studies to runs.csv: `python docs/results/record.py results/main ...`.

A run that is there already is replaced. `python docs/generate.py` then rewrites the docs' tables and figure.
"""

import sys
from pathlib import Path
from typing import Any

import pandas

from fedtd_fast.studies.results import SavedCell, SavedStudy, open_study

RUNS = Path(__file__).with_name("runs.csv")
KEY = ["dataset", "partition", "changes", "defense", "seed"]
# These change nothing of what a run learns.
BOOKKEEPING = ["eval_every", "keep_features", "data_root", "threads"]
SCORES = ["accuracy", "failure_rate", "attacker_weight", "target_recall"]
EARLY_ROUND = 30


def row_of(study: SavedStudy, cell: SavedCell) -> dict[str, Any]:
    """`changes` holds the other options that depart from the defaults, so studies that share a run share its row."""
    assert cell.result
    changed = sorted(cell.options.keys() - {*KEY, *BOOKKEEPING})
    place = cell.result["config"] | {"changes": " ".join(f"{name}={cell.options[name]}" for name in changed)}
    early = next((record for record in study.details(cell)["history"] if record["round"] == EARLY_ROUND), {})
    scores = {name: cell.result[name] for name in SCORES} | {f"accuracy_{EARLY_ROUND}": early.get("accuracy")}
    return {name: place[name] for name in KEY} | scores


def record(folders: list[str]) -> None:
    studies = [open_study(folder) for folder in folders]
    new = pandas.DataFrame(row_of(study, cell) for study in studies for cell in study.cells if cell.result)
    old = pandas.read_csv(RUNS).fillna({"changes": ""}) if RUNS.exists() else None
    runs = pandas.concat([old, new]).drop_duplicates(KEY, keep="last").sort_values(KEY)
    runs.to_csv(RUNS, index=False, float_format="%.2f", lineterminator="\n")


if __name__ == "__main__":
    record(sys.argv[1:])
