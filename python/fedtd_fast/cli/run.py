"""`fedtd run`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedtd_fast.cli import options as shared
from fedtd_fast.cli.options import option


def command(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(metavar="FILE.toml", help="Options, which flags override.")] = None,
    dataset: shared.Dataset = None,
    task: shared.Task = None,
    data_root: shared.DataRoot = None,
    partition: shared.Partition = None,
    clients: shared.Clients = None,
    malicious: shared.Malicious = None,
    participation: shared.Participation = None,
    model: shared.Model = None,
    attack: Annotated[
        str | None, option("NAME", "A name, or file.py:Class. [default: renyi, on links single-node, else dba]")
    ] = None,
    defense: Annotated[
        str | None, option("NAME", "A name, file.py:Class, or a chain as in a+b. [default: fedtd on nodes, else flame]")
    ] = None,
    secure_aggregation: shared.SecureAggregation = False,
    rounds: shared.Rounds = None,
    local_epochs: shared.LocalEpochs = None,
    seed: Annotated[
        int | None, option("N", "Decides the partition, the attackers and every draw. [default: 0]")
    ] = None,
    protocol: shared.Protocol = None,
    eval_every: Annotated[int | None, option("N", "Rounds between scores; 0: only at the end. [default: 10]")] = None,
    device: shared.Device = None,
    threads: Annotated[str | None, option("N", "auto takes as many as torch would. [default: auto]")] = None,
    engine: Annotated[
        str | None, option("NAME", "native, batched, torch, or auto for the fastest that can. [default: auto]")
    ] = None,
    memory_budget: shared.MemoryBudget = None,
    keep_features: Annotated[bool, typer.Option("--keep-features", help="Record what clients were judged by.")] = False,
    assignments: shared.Assignments = None,
    controls: Annotated[
        bool, typer.Option("--controls", help="Also run no attack, no defense and the oracle.")
    ] = False,
    json: shared.Json = False,
    out: Annotated[str | None, option("DIR", "Save the result, the config and the model here.")] = None,
) -> None:
    """Train one federation under an attack and a defense."""
    from fedtd_fast.cli.summary import print_summary
    from fedtd_fast.config import flat_options, read_options
    from fedtd_fast.engine.run import Interrupted, UnsavedResult, run, switch

    given = {name: value for name, value in context.params.items() if value is not None and value is not False}
    flags = {name: value for name, value in given.items() if name not in ("file", "assignments")}
    options = (read_options(file) if file else {}) | flat_options(flags | {"set": assignments})
    show = (lambda result: print(result.to_json())) if switch("json", options.pop("json", False)) else print_summary
    try:
        # Whatever a library or a user's own attack prints must not land in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            result = run(progress=options.pop("progress", True), **options)
    except UnsavedResult as error:
        show(error.result)
        raise
    except Interrupted as stop:
        show(stop.result)
        saved = f" Saved to {options['out']}" if "out" in options else ""
        print(f"Stopped after round {len(stop.result.history)}.{saved}", file=sys.stderr)
        raise
    show(result)
    if "out" in options:
        print(f"Saved to {options['out']}", file=sys.stderr)
