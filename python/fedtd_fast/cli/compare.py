"""`fedtd compare`."""

import contextlib
import dataclasses
import json
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from fedtd_fast.cli import options as shared
from fedtd_fast.cli.options import option

if TYPE_CHECKING:
    from fedtd_fast.report.ranking import Ranking, Standing

RUN = (
    *("dataset", "task", "partition", "clients", "malicious", "participation"),
    *("model", "rounds", "local_epochs", "protocol", "secure_aggregation"),
)
EXECUTION = ("workers", "threads", "memory_budget", "data_root", "other_code")


def command(
    context: typer.Context,
    dataset: shared.Dataset = None,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder. The same command resumes it.")] = "comparison",
    attacks: Annotated[str | None, option("A,B", "Names, or file.py:Class. [default: by kind of data]")] = None,
    defenses: Annotated[
        str | None, option("A,B", "Likewise, or chains as a+b. The controls are added. [default: by kind of data]")
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="How many seeds, from 0.")] = 3,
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
    workers: shared.Workers = None,
    threads: shared.WorkerThreads = None,
    memory_budget: shared.WorkerBudget = None,
    other_code: shared.OtherCode = None,
    dry_run: shared.DryRun = False,
    as_json: shared.Json = False,
    metrics: shared.Metrics = None,
) -> None:
    """Rank defenses by their worst case on one dataset, and write a report.

    The folder is a study, so adding a defense or a seed runs only what is new. --set applies to the runs whose method
    has that setting. --json gives ranking, controls, notes, warnings, failures and report.
    """
    from fedtd_fast.cli import study_summary
    from fedtd_fast.cli.printing import say
    from fedtd_fast.config import flat_options
    from fedtd_fast.report.build import write_report
    from fedtd_fast.report.estimates import named
    from fedtd_fast.report.grid import Grid
    from fedtd_fast.report.ranking import rank
    from fedtd_fast.studies import comparison, forecast, runner
    from fedtd_fast.studies.definition import typed

    chosen = named(_names(metrics))
    given = {name: value for name, value in context.params.items() if value is not None and value is not False}
    execution = {name: given[name] for name in EXECUTION if name in given}
    base = {name: given[name] for name in (*RUN, "device") if name in given}
    base |= {name: typed(text) for name, text in flat_options({"set": assignments}).items()}
    definition = comparison.comparison(base, _names(attacks), _names(defenses), seeds)
    if dry_run:
        with contextlib.redirect_stdout(sys.stderr):
            expected = forecast.forecast(definition, out, **execution)
        return print(json.dumps(expected)) if as_json else study_summary.print_forecast(expected)

    started = time.monotonic()
    with contextlib.redirect_stdout(sys.stderr):
        runner.Plan(definition)
        comparison.try_data({"data_root": data_root} | base)
        study = runner.complete(definition, out, progress=True, **execution)
    ranking, page = rank(Grid(study, chosen)), write_report(study.folder, metrics=_names(metrics))
    summary = study_summary.summarise(study, time.monotonic() - started)
    if as_json:
        rows = {"ranking": [at.row() for at in ranking.ranked], "controls": [at.row() for at in ranking.controls]}
        notes = [*summary["notes"], *filter(None, [ranking.certainty]), *ranking.notes]
        print(json.dumps(summary | rows | {"notes": notes, "report": str(page)}))
    else:
        say(definition.description)
        _print_ranking(ranking)
        study_summary.print_progress(summary)
        say(f"Report: {page}")
    raise typer.Exit(1 if summary["failures"] else 0)


def _names(text: str | None) -> list[str]:
    names = (name.strip() for name in (text or "").split(","))
    return [name if ":" in name else name.lower() for name in names if name]


def _print_ranking(ranking: "Ranking") -> None:
    from fedtd_fast.cli.printing import print_table, say
    from fedtd_fast.report.labels import wrapped
    from fedtd_fast.report.sections.worst_case import entries, explanation, header

    if not ranking.attacks:
        return say("Nothing is ranked: no finished run had an attacker with test data to trigger.", "yellow")
    brief = dataclasses.replace(ranking, shown=ranking.main)

    def row(standing: "Standing", role: str = "") -> list[str]:
        """On two lines, to fit 80 columns."""
        place, defense, attack, *figures = entries(brief, standing)
        named = "\n".join(filter(None, (defense.text, f"  {attack.text}", defense.verdict or role)))
        return [place.text, named, *(f"{entry.text}\n{entry.aside}".strip() for entry in figures)]

    titles = [
        "Rank",
        "Defense\n  worst attack",
        *header(brief)[3:-3],
        "Δ success from no defense",
        f"Worst {ranking.main_score.in_text}",
        f"{ranking.main_score.title} with no attack",
    ]
    rows = [*map(row, ranking.ranked), [], *(row(standing, "(control)") for standing in ranking.controls)]
    say()
    print_table(rows, [title if "\n" in title else wrapped(title, 8) for title in titles], numbers_from=2)
    for remark in ranking.remarks:
        say(f"{remark}.", "yellow")
    say(f"\n{explanation(ranking)} In percent; ± is the 95% interval over the seeds.")
    if ranking.certainty:
        say(ranking.certainty, "bold")
    for note in ranking.notes:
        say(f"Warning: {note}", "yellow")
