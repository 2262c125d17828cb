"""`fedtd audit`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedtd_fast.cli import options as shared
from fedtd_fast.cli.options import option


def command(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(metavar="FILE.toml", help="Options, which flags override.")] = None,
    dataset: shared.Dataset = None,
    defense: Annotated[str | None, option("NAME", "A name, file.py:Class, or a chain as in a+b.")] = None,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder. The same command resumes it.")] = "audit",
    trials: Annotated[
        int | None, option("N", "Attacks to try. From 100, slow triggers are among them. [default: 60]")
    ] = None,
    seeds: Annotated[int | None, option("N", "Fresh seeds that confirm the worst. [default: 5]")] = None,
    seed: Annotated[
        int | None, option("N", "The first of those. The search's own lie far after it. [default: 0]")
    ] = None,
    attack: Annotated[
        str | None, option("NAME", "The only trigger to try, or file.py:Class. [default: several]")
    ] = None,
    task: shared.Task = None,
    secure_aggregation: shared.SecureAggregation = False,
    partition: shared.Partition = None,
    clients: shared.Clients = None,
    malicious: shared.Malicious = None,
    participation: shared.Participation = None,
    model: shared.Model = None,
    rounds: shared.Rounds = None,
    local_epochs: shared.LocalEpochs = None,
    protocol: shared.Protocol = None,
    assignments: shared.Assignments = None,
    data_root: shared.DataRoot = None,
    device: shared.Device = None,
    engine: Annotated[str | None, option("NAME", "As in `fedtd run`. [default: auto]")] = None,
    workers: shared.Workers = None,
    threads: shared.WorkerThreads = None,
    memory_budget: shared.WorkerBudget = None,
    other_code: shared.OtherCode = None,
    executor: Annotated[str | None, option("local|ray", "As in `fedtd study`. [default: local]")] = None,
    address: Annotated[str | None, option("HOST:PORT", "A Ray cluster to join.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Search for the worst attack on one defense, confirm it on fresh seeds, and write DIR/audit.html.

    The search varies the trigger, the craft, their settings, the timing and the lies in reports. --set attack.NAME
    fixes a setting in every trial. --json gives worst, by_knowledge, breaking_point, lifespan, no_attack and flags.
    """
    from fedtd_fast.config import Config, flat_options, read_options
    from fedtd_fast.engine import preflight
    from fedtd_fast.studies.definition import typed

    given = {name: value for name, value in context.params.items() if value is not None and value is not False}
    flags = {name: value for name, value in given.items() if name not in ("file", "assignments", "as_json")}
    flags |= {name: typed(text) for name, text in flat_options({"set": assignments}).items()}
    options = (read_options(file) if file else {}) | flags
    preflight.check_names(Config.from_options({name: options[name] for name in options.keys() & {"attack", "defense"}}))

    from fedtd_fast.audit.runner import run_audit

    with contextlib.redirect_stdout(sys.stderr):
        summary = run_audit(progress=True, **options)
    print(json.dumps(summary)) if as_json else _print_summary(summary)
    raise typer.Exit(1 if summary["failures"] else 0)


def _print_summary(summary: dict[str, Any]) -> None:
    from fedtd_fast.audit import page, wording
    from fedtd_fast.cli.printing import print_table, say

    say(f"Audit of {summary['description']}")
    for statement in wording.statements(summary):
        say(f"\n{statement.title}", "bold")
        say(statement.text)
        if statement.repeat:
            say(f"  {statement.repeat}", "dim")
    say("\nThe worst at each level of knowledge", "bold")
    rows = [[f"{at.text} {at.aside}\n{at.verdict}".strip() for at in row] for row in page.level_rows(summary)]
    print_table(rows, ["Knowledge", "Success", "Poisoning", "Accuracy lost"], numbers_from=1)
    say(f"\n{wording.INTERVALS}")
    for flag in (*summary["flags"], *summary["failures"]):
        say(f"Warning: {flag}", "yellow")
    say(f"Report: {summary['report']}")
