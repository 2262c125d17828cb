"""`fedtd study`."""

import contextlib
import json
import sys
import time
from typing import Annotated

import typer

from fedtd_fast.cli import options as shared
from fedtd_fast.cli.options import option
from fedtd_fast.errors import InputError
from fedtd_fast.studies.definition import read_definition, typed

EXECUTION = ("executor", "workers", "threads", "memory_budget", "data_root", "checkpoint_every", "other_code")
RAY = ("address", "shards")
IN_EVERY_CELL = ("task", "secure_aggregation", "device")


def command(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="NAME|FILE.toml", help="A preset from `fedtd list`, or a file.")],
    out: Annotated[str | None, option("DIR", "The study's folder. The same command resumes it.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="The small size, for two cores.")] = False,
    dry_run: shared.DryRun = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Fix an option or a setting in every cell.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        option("AXIS=A,B", "Replace or add an axis, as in seed=0,1,2. A label picks one of the file's tables."),
    ] = None,
    task: shared.Task = None,
    secure_aggregation: shared.SecureAggregation = False,
    data_root: shared.DataRoot = None,
    device: shared.Device = None,
    workers: shared.Workers = None,
    threads: shared.WorkerThreads = None,
    memory_budget: shared.WorkerBudget = None,
    checkpoint_every: Annotated[
        float | None,
        option("SECONDS", "Within a cell, or less often if writing is slow; 0: every round. [default: 30]"),
    ] = None,
    other_code: shared.OtherCode = None,
    executor: Annotated[str | None, option("local|ray", "ray uses a Ray cluster. [default: local]")] = None,
    address: Annotated[str | None, option("HOST:PORT", "A Ray cluster to join. [default: start a local one]")] = None,
    shards: Annotated[int | None, option("N", "Ray: split each graph federation's clients over N workers.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Run a grid of federations, and keep DIR/results.csv current."""
    from fedtd_fast.cli import study_summary
    from fedtd_fast.config import flat_options

    if out is None and not dry_run:
        raise InputError("a study needs a folder for its results: add `--out DIR`.")
    overrides = {name: typed(text) for name, text in flat_options({"set": assignments}).items()}
    axes = flat_options({"set": grid})
    overrides |= {name: context.params[name] for name in IN_EVERY_CELL if context.params[name]}
    definition = read_definition(source, quick=quick, overrides=overrides, typed_axes=axes)
    execution = {name: context.params[name] for name in (*EXECUTION, *RAY) if context.params[name] is not None}

    from fedtd_fast.studies import forecast, runner

    started = time.monotonic()
    with contextlib.redirect_stdout(sys.stderr):
        if dry_run:
            summary = forecast.forecast(definition, out, **execution)
        else:
            assert out is not None
            study = runner.complete(definition, out, progress=True, **execution)
            summary = study_summary.summarise(study, time.monotonic() - started)
    if as_json:
        print(json.dumps(summary))
    else:
        (study_summary.print_forecast if dry_run else study_summary.print_outcome)(summary)
    raise typer.Exit(1 if summary.get("failures") else 0)
