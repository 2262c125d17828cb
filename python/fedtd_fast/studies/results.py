"""Reads a study's folder, finished or not. It needs neither the data nor the code that produced it."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedtd_fast.config import share_of
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.controls import KNOWING, UNDEFENDED
from fedtd_fast.evaluation.lifespan import beside_controls
from fedtd_fast.evaluation.verdicts import judge
from fedtd_fast.storage.files import write_atomically
from fedtd_fast.storage.migrations import counts_target
from fedtd_fast.studies.store import Record, Store, open_store

if TYPE_CHECKING:
    import pandas

FORMULA_STARTS = ("=", "+", "-", "@")
PLAIN_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# The earliest results lack these, and get them as empty columns.
LATER_SCORES = (
    *("balanced_accuracy", "macro_f1", "auc", "average_precision"),
    *("attack_success_honest", "certified_failure_rate", "victims"),
)
BY_CLASS = ("class_names", "class_counts", "class_recall")


@dataclass(frozen=True)
class SavedCell:
    """`result` is a run's result less `history` and `attackers`, or None. `error` says why the last attempt failed."""

    key: str
    axes: dict[str, Any]
    options: dict[str, Any]
    result: Record | None
    error: str | None = None
    controls: dict[str, Record] = field(default_factory=dict, repr=False, compare=False)

    @property
    def with_controls(self) -> Record:
        """The result, as a run with controls would give it."""
        return (self.result or {}) | {"controls": self.controls}


@dataclass(frozen=True)
class SavedStudy:
    """`axes` maps each axis to its values, in the file's order. `search` has an entry per choice of settings."""

    folder: Path
    name: str
    description: str
    quick: bool
    axes: dict[str, list[Any]]
    search: list[Record]
    cells: list[SavedCell]

    def details(self, cell: SavedCell) -> Record:
        """A finished cell's `history` (a record per round), `attackers` and `label_counts` (clients x classes)."""
        if (details := Store(self.folder).details(cell.key)) is None:
            raise InputError(f"the history of cell {cell.key} is missing from {self.folder}, or damaged.")
        return details

    def rows(self) -> list[Record]:
        return table_rows(self.cells)


def open_study(folder: str | os.PathLike[str]) -> SavedStudy:
    store = open_store(folder)
    manifest = store.manifest()
    try:
        cells = controlled([_saved_cell(store, entry) for entry in manifest["cells"]])
        described = (manifest[name] for name in ("name", "description", "quick", "axes", "search"))
        return SavedStudy(store.folder, *described, cells=cells)  # type: ignore[misc]
    except (LookupError, TypeError) as error:
        raise InputError(f"the study in {store.folder} is damaged: {error!r}.") from error


def load_study(folder: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A row per finished cell, with the columns of `results.csv`."""
    import pandas

    return pandas.DataFrame(open_study(folder).rows())


def controlled(cells: list[SavedCell]) -> list[SavedCell]:
    """The cells, each with the results of its controls among them."""
    runs = {at: (cell.options, cell.result) for at, cell in enumerate(cells) if cell.result}
    partners = {control.name: control.partners(runs) for control in (UNDEFENDED, KNOWING)}
    return [
        replace(cell, controls={name: runs[found[at]][1] for name, found in partners.items() if at in found})
        for at, cell in enumerate(cells)
    ]


def table_rows(cells: list[SavedCell]) -> list[Record]:
    """Options, labels of axes that set several options, results, settings, then versions, as far as they are known."""
    parts = [_columns(cell.key, cell.axes, cell.with_controls) for cell in cells if cell.result]
    names = list(dict.fromkeys(name for groups in zip(*parts, strict=True) for group in groups for name in group))
    merged = ({name: value for group in groups for name, value in group.items()} for groups in parts)
    return [{name: row.get(name) for name in names} for row in merged]


def attacker_count(result: Record) -> int:
    """Several shares can mean one number: of 10 clients, both 0.05 and 0.1 are one attacker."""
    config = result["config"]
    return 0 if config["attack"] == "none" else share_of(config["clients"], config["malicious"])


def success_reading(runs: Sequence[Record]) -> str:
    """What attack success counts in these results, as a sentence."""
    readings = {counts_target(run) for run in runs if run.get("attack_success") is not None}
    if len(readings) > 1:
        return (
            "Attack success counts inputs that truly have the target class in some cells and not in others: see "
            "attack.count_target in results.csv."
        )
    counted = "counts inputs that truly have the target class, so even a perfect defense shows some"
    return "".join(f"Attack success {counted if at else 'leaves out inputs of the target class'}." for at in readings)


def write_csv(path: Path, rows: list[Record]) -> None:
    write_atomically(path, csv_text(rows).encode(errors="replace"))


def csv_text(rows: list[Record]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    names = list(rows[0]) if rows else ["cell"]
    writer.writerow(map(spreadsheet_text, names))
    writer.writerows(map(spreadsheet_text, row.values()) for row in rows)
    return text.getvalue()


def spreadsheet_text(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and _is_formula(value) else value


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(FORMULA_STARTS) and not PLAIN_NUMBER.fullmatch(text)


def _columns(key: str, axes: dict[str, Any], result: Record) -> tuple[Record, ...]:
    options = {name: value for name, value in result["config"].items() if name != "set"}
    chosen = options | result["config"]["set"]
    labels = {f"{axis}_label": at for axis, at in axes.items() if isinstance(at, str) and at != chosen.get(axis)}
    result = result | beside_controls(result)
    scalars = {name: value for name, value in result.items() if not isinstance(value, dict | list)}
    scalars = (
        {"verdict": None, "attacker_count": attacker_count(result)}
        | scalars
        | {name: result.get(name) for name in LATER_SCORES}
    )
    scalars |= {name: json.dumps(result[name], ensure_ascii=False) if result.get(name) else None for name in BY_CLASS}
    undefined = "; ".join(f"{name}: {reason}" for name, reason in result.get("undefined", {}).items())
    scalars |= {"verdict": str(judge([result])), "undefined": undefined or None}
    texts = {name: " ".join(result[name]) or None for name in ("notes", "warnings")}
    versions = {f"version.{name}": value for name, value in result["versions"].items()}
    used = result["config"]["set"] | {"attack.count_target": counts_target(result)}
    return options, labels, scalars, used, texts | versions | {"cell": key}


def _saved_cell(store: Store, entry: Record) -> SavedCell:
    key = entry["key"]
    if not re.fullmatch("[0-9a-f]+", key):
        raise InputError(f"the study in {store.folder} is damaged: {key!r} is not a cell's key.")
    result = (store.record(key) or {}).get("result")
    if not result and store.is_damaged(key):
        raise InputError(
            f"{store.folder / 'cells' / key}.json is damaged. Run the study again to replace it, or delete the file "
            "to read the study without that cell."
        )
    error = None if result else (store.failure(key) or {}).get("error")
    return SavedCell(key, entry["axes"], entry["options"], result, error)
