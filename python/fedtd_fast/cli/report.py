"""`fedtd report`."""

from typing import Annotated

import typer

from fedtd_fast.cli.options import Metrics, option
from fedtd_fast.errors import InputError


def command(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A study's folder, finished or not.")],
    where: Annotated[list[str] | None, option("AXIS=VALUE", "Report only those cells. May be repeated.")] = None,
    png: Annotated[bool, typer.Option("--png", help="Write each figure as PNG too.")] = False,
    metrics: Metrics = None,
) -> None:
    """Write a study's tables and figures, and DIR/report.html.

    --where keeps a cell that the axis does not affect, as FedAvg under defense.tau. Name the controls too when you
    choose defenses. A new report replaces the last one's files, and leaves others alone. Labels outside the Latin
    alphabet need a LaTeX engine and a font that have them.
    """
    from fedtd_fast.cli.printing import say
    from fedtd_fast.report.build import FILES, write_report

    chosen: dict[str, list[str]] = {}
    for text in where or []:
        axis, sign, value = text.partition("=")
        if not sign:
            raise InputError(f"--where is written AXIS=VALUE, as in dataset=cora, but got {text!r}.")
        chosen.setdefault(axis.strip().lower().replace("-", "_"), []).append(value.strip())
    page = write_report(folder, where=chosen, png=png, metrics=(metrics or "").split(","))
    say(f"Report: {page}\nIts tables (CSV, LaTeX) and figures: {page.parent / FILES}")
