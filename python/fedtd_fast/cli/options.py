"""Options that several commands share."""

from typing import Annotated, Any

import typer


def option(kind: str, text: str) -> Any:
    return typer.Option(metavar=kind, help=text, show_default=False)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else on standard output.")]
DataRoot = Annotated[str | None, option("DIR", "Where named datasets lie. [default: $FEDTD_DATA, else the cache]")]
Device = Annotated[str | None, option("NAME", "auto, cpu, cuda or cuda:N. [default: auto]")]
MemoryBudget = Annotated[str | None, option("SIZE", "For updates and workspace, as in 2GB. [default: half of free]")]
WorkerBudget = Annotated[str | None, option("SIZE", "For each worker, as in 2GB. [default: a share of half of free]")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other setting, as in defense.tau=0.6. May be repeated."),
]
Dataset = Annotated[str | None, option("NAME|PATH", "A name from `fedtd list`, or a path. [default: synthetic]")]
Task = Annotated[str | None, option("NAME", "Predict classes, or the links of a graph. [default: classes]")]
SecureAggregation = Annotated[
    bool, typer.Option("--secure-aggregation", help="The defense gets only the sum. No cryptography runs.")
]
Partition = Annotated[str | None, option("NAME", "How the data are dealt to clients. [default: iid]")]
Clients = Annotated[int | None, option("N", "At most 1,000,000. [default: 10]")]
Malicious = Annotated[float | None, option("SHARE", "Share of clients that attack. [default: 0.3]")]
Participation = Annotated[float | None, option("SHARE", "Share of clients in each round. [default: 1.0]")]
Model = Annotated[str | None, option("NAME", "A name, or file.py:name. [default: by kind of data]")]
Rounds = Annotated[int | None, option("N", "Rounds of training. [default: 100]")]
LocalEpochs = Annotated[int | None, option("N", "In each round. On nodes, an epoch is one step. [default: 5]")]
Protocol = Annotated[
    str | None, option("NAME", "paper takes the papers' data preparation, optimiser, upload and test split.")
]
Workers = Annotated[
    int | None,
    option("N", "Cells at once; 0 runs them in this process. [default: one per core and 2 GiB, or one on a GPU]"),
]
WorkerThreads = Annotated[int | None, option("N", "For each worker. [default: 1]")]
OtherCode = Annotated[str | None, option("keep|rerun", "What to do with results of another version.")]
Metrics = Annotated[str | None, option("A,B", "The columns, as in auc,macro_f1. The first orders the rows.")]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="List the cells and missing data, and try rounds for up to 20 s to estimate the time."
    ),
]
