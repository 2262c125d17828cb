"""The README's figure, from runs.csv."""

from pathlib import Path

import pandas

from docs.results.tables import MAIN, PARTITIONS, matched, means, ranked
from fedtd_fast.report import plotting

FIGURE = Path(__file__).parents[1] / "images" / "fedtd-main.svg"
PANELS = {"accuracy": "Accuracy, %", "failure_rate": "Backdoor's failure rate, %"}


def _plotted() -> pandas.DataFrame:
    rows = {label: means(matched([change], [defense]), "partition") for label, (change, defense) in MAIN.items()}
    return pandas.concat(rows)[[*PANELS]]


def description() -> str:
    """The plotted values. The file carries them, because its drawing differs between versions of matplotlib."""
    return _plotted().to_csv(float_format="%.1f", lineterminator="; ")


def is_current() -> bool:
    return description() in FIGURE.read_text(encoding="utf-8")


def draw() -> None:
    from matplotlib.figure import Figure

    found, order = _plotted().swaplevel(), ranked()[::-1]
    with plotting.style():
        figure = Figure(figsize=(7.5, 4), layout="constrained")
        for panel, (score, title) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
            for (partition, label), colour, marker in zip(PARTITIONS.items(), plotting.COLOURS, "os", strict=False):
                panel.plot(found.loc[partition][score][order], order, marker, color=colour, label=label)
            panel.set_title(title)
            panel.tick_params(axis="y", length=0)
            panel.grid()
        panel.set_xlim(0, 100)
        panel.legend(loc="lower right")
        figure.savefig(FIGURE, metadata={"Date": None, "Creator": None, "Description": description()})
