"""The docs' tables of the non-IID study, from noniid.csv."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas

import fedtd_fast
from docs.results.record import RECORDS, recorded
from fedtd_fast.evaluation.controls import succeeds

Rows = Iterator[list[str]]
Run = dict[str, Any]
PUBLISHED = Path(fedtd_fast.__file__).parent / "report" / "papers" / "noniid.csv"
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
    ours = _by_key(recorded("noniid"))
    theirs = _by_key(pandas.read_csv(PUBLISHED).query("table == 'IV'").replace("emnist", "mnist"))

    def cell(setting: tuple[str, str], defense: str) -> str:
        run, undefended = ours[*setting, defense], (*setting, "fedavg")
        text = f"{run['attack_success']:.0f}"
        if defense == "fedavg":
            return text
        mark = "" if succeeds(theirs[*setting, defense], theirs[undefended]) else " †"
        return (f"**{text}**" if succeeds(run, ours[undefended]) else text) + mark

    yield from _grid("Attack success", ("fedavg", *DEFENSES), ours, cell)
    accuracies = recorded("noniid").groupby(["dataset", "partition"]).accuracy.agg(["min", "max"])
    yield ["Accuracies", *("{min:.1f}–{max:.1f}".format(**accuracies.loc[setting]) for setting in _columns().values())]
    yield ["Attacked rounds", *(str(ours[*setting, "fedavg"]["rounds"]) for setting in _columns().values())]


def detection() -> Rows:
    ours = _by_key(recorded("noniid"))
    yield from _grid(
        "TPR / TNR", DEFENSES, ours, lambda setting, defense: "{tpr:.0f} / {tnr:.0f}".format(**ours[*setting, defense])
    )


def _grid(title: str, defenses: tuple[str, ...], runs: dict[Any, Run], cell: Callable[..., str]) -> Rows:
    yield [title, *_columns()]
    for name in defenses:
        yield [f"`{name}`", *(cell(at, name) if (*at, name) in runs else "Not run" for at in _columns().values())]


def _columns() -> dict[str, tuple[str, str]]:
    """Those that have been run."""
    played = set(recorded("noniid")[["dataset", "partition"]].itertuples(index=False, name=None))
    return {name: setting for name, setting in COLUMNS.items() if setting in played}


def _by_key(runs: pandas.DataFrame) -> dict[Any, Run]:
    return runs.set_index([*RECORDS["noniid"].key]).to_dict("index")
