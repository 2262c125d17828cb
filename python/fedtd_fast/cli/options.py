"""Options that several commands share."""

from typing import Annotated, Any

import typer


def option(kind: str, text: str) -> Any:
    return typer.Option(metavar=kind, help=text, show_default=False)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else on standard output.")]
DataRoot = Annotated[str | None, option("DIR", "Where named datasets lie. [default: $FEDTD_DATA, else the cache]")]
Device = Annotated[str | None, option("NAME", "auto, cpu, cuda or cuda:N. [default: auto]")]
MemoryBudget = Annotated[str | None, option("SIZE", "For updates and workspace, as in 2GB. [default: half of free]")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other setting, as in defense.tau=0.6. May be repeated."),
]
