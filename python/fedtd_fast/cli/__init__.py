"""The `fedtd` command: argument parsing and printing, nothing else.

Each command imports what it needs when it runs, so that `--help` answers at once.
"""

import atexit
import gc
import sys
from typing import Annotated

import typer

from fedtd_fast import __version__
from fedtd_fast.cli import audit, compare, doctor, inspect, names, predict, report, run, study
from fedtd_fast.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("run")(run.command)
app.command("compare")(compare.command)
app.command("audit")(audit.command)
app.command("predict")(predict.command)
app.command("study")(study.command)
app.command("report")(report.command)
app.command("inspect")(inspect.command)
app.command("list")(names.command)
app.command("doctor")(doctor.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedtd-fast {__version__}")
        raise typer.Exit


@app.callback()
def _fedtd(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A lab for backdoor attacks and defenses in federated learning."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 2 after a user's mistake, with 130 after Ctrl-C, and otherwise with 1."""
    # Python's last collections would walk through all of torch's objects, for a tenth of a short run's time.
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="fedtd")
    except InputError as error:
        from fedtd_fast.cli.printing import printable

        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
