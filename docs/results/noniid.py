"""The docs' tables of the non-IID study, from noniid.csv. As a script, this adds a study's finished cells to that file:

fedtd study noniid-cpu --out results/noniid-cpu
python docs/results/noniid.py results/noniid-cpu
python -m docs.generate
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas

import fedtd_fast
from fedtd_fast.engine.controls import succeeds
from fedtd_fast.report.published import PARTITION_SETTINGS
from fedtd_fast.studies.results import open_study

Rows = Iterator[list[str]]
Run = dict[str, Any]
RUNS = Path(__file__).with_suffix(".csv")
PUBLISHED = Path(fedtd_fast.__file__).parent / "report" / "papers" / "noniid.csv"
KEY = ["dataset", "partition", "defense"]
SCORES = ["accuracy", "attack_success", "tpr", "tnr"]
COLUMNS = {
    "IID": ("mnist", "iid"),
    "Dir(0.5)": ("mnist", "dirichlet 0.5"),
    "Dir(0.1)": ("mnist", "dirichlet 0.1"),
    "#C=3": ("mnist", "classes 3"),
    "#C=2": ("mnist", "classes 2"),
    "Gau(0.1)": ("mnist", "noise 0.1"),
    "qDir(0.5)": ("mnist", "quantity 0.5"),
    "FEMNIST": ("femnist", "natural"),
    "LOAN": ("loan", "natural"),
}
DEFENSES = (
    *("flame", "freqfed", "flshield", "foolsgold", "crowdguard"),
    *("fltrust", "fldetector", "fl-defender", "multi-metrics"),
)


def outcomes() -> Rows:
    """A success by the study's rule is bold, and † marks a failure in the study's own Table IV."""
    ours = _by_key(pandas.read_csv(RUNS))
    theirs = _by_key(pandas.read_csv(PUBLISHED).query("table == 'IV'").replace("emnist", "mnist"))

    def cell(setting: tuple[str, str], defense: str) -> str:
        run, undefended = ours[*setting, defense], (*setting, "fedavg")
        text = f"{run['accuracy']:.0f} / {run['attack_success']:.0f}"
        if defense == "fedavg":
            return text
        mark = "" if succeeds(theirs[*setting, defense], theirs[undefended]) else " †"
        return (f"**{text}**" if succeeds(run, ours[undefended]) else text) + mark

    yield from _grid("Accuracy / BA", ("fedavg", *DEFENSES), ours, cell)
    yield ["Attacked rounds", *(str(ours[*setting, "fedavg"]["rounds"]) for setting in COLUMNS.values())]


def detection() -> Rows:
    ours = _by_key(pandas.read_csv(RUNS))
    yield from _grid(
        "TPR / TNR", DEFENSES, ours, lambda setting, defense: "{tpr:.0f} / {tnr:.0f}".format(**ours[*setting, defense])
    )


def _grid(title: str, defenses: tuple[str, ...], runs: dict[Any, Run], cell: Callable[..., str]) -> Rows:
    yield [title, *COLUMNS]
    for name in defenses:
        yield [f"`{name}`", *(cell(at, name) if (*at, name) in runs else "Not run" for at in COLUMNS.values())]


def _by_key(runs: pandas.DataFrame) -> dict[Any, Run]:
    return runs.set_index(KEY).to_dict("index")


def row_of(result: Run) -> Run:
    """With the partition named as in the published table."""
    config = result["config"]
    row = {name: config[name] for name in (*KEY, "rounds")} | {name: result[name] for name in SCORES}
    if setting := PARTITION_SETTINGS.get(config["partition"]):
        row["partition"] += f" {config['set'][f'partition.{setting}']:g}"
    return row


def record(folders: list[str]) -> None:
    new = pandas.DataFrame(row_of(cell.result) for path in folders for cell in open_study(path).cells if cell.result)
    old = pandas.read_csv(RUNS) if RUNS.exists() else None
    runs = pandas.concat([old, new]).drop_duplicates(KEY, keep="last").sort_values(KEY)
    runs.to_csv(RUNS, index=False, float_format="%.2f", lineterminator="\n")


if __name__ == "__main__":
    record(sys.argv[1:])
