"""`fedtd list`."""

import contextlib
import dataclasses
import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fedtd_fast.cli.options import Json

if TYPE_CHECKING:
    from fedtd_fast.about.entries import Listing
    from fedtd_fast.about.fields import Setting

LONGEST_DEFAULT = 20
NAME = (
    "A listed name; `train`; a format of your own data, such as tables, images, tu, .npz or .csv; or your own attack "
    "or defense as file.py:Class, which runs that file."
)


def command(
    as_json: Json = False, name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=NAME)] = None
) -> None:
    """List all names, or give one's paper, needs, settings and departures."""
    from fedtd_fast.studies import preset_names

    if name is None:
        _list_all(as_json)
    elif (preset := name.strip().lower()) in preset_names():
        _show_preset(preset, as_json)
    else:
        _describe(name, as_json)


def _list_all(as_json: bool) -> None:
    from fedtd_fast.cli.printing import print_table, say
    from fedtd_fast.defenses import ON_THE_SUM
    from fedtd_fast.engine import catalog
    from fedtd_fast.studies import preset_names

    names = catalog.names() | {"studies": preset_names()}
    if as_json:
        print(json.dumps(names))
    else:
        print_table((plural, ", ".join(entries)) for plural, entries in names.items())
        say(f"\nUnder --secure-aggregation, these defenses work: {', '.join(ON_THE_SUM)}.")
        say("`fedtd list NAME` describes one of these, and `fedtd list train` the settings of training.")


def _show_preset(name: str, as_json: bool) -> None:
    """The file itself, so that it can be saved and changed."""
    from fedtd_fast.cli.printing import printable
    from fedtd_fast.storage.files import read_toml
    from fedtd_fast.studies import PRESETS

    path = PRESETS / f"{name}.toml"
    print(json.dumps(read_toml(path)) if as_json else printable(path.read_text(encoding="utf-8").rstrip()))


def _describe(name: str, as_json: bool) -> None:
    from fedtd_fast.about.entries import entries

    with contextlib.redirect_stdout(sys.stderr):
        found = entries(name)
    if as_json:
        print(json.dumps({"entries": [dataclasses.asdict(entry) for entry in found]}, default=str))
    else:
        for entry in found:
            _print_entry(entry)


def _print_entry(entry: "Listing") -> None:
    from fedtd_fast.about.entries import KINDS
    from fedtd_fast.cli.printing import print_table, say

    say(f"{entry.name} ({entry.group}), for {', '.join(KINDS[kind] for kind in entry.kinds)}\n", "bold")
    parts = {
        "Summary": [entry.summary],
        "Paper": [entry.paper],
        "Needs": [", ".join(entry.needs)],
        "Departures": entry.departures,
        "Notes": entry.notes,
        "Secure aggregation": [entry.secure_aggregation],
    }
    print_table(("" if at else title, text) for title, texts in parts.items() for at, text in enumerate(texts) if text)
    say()
    if entry.settings:
        print_table(map(_row, entry.settings), ["Setting", "Default", "Meaning [values]"])
    else:
        say("It has no settings.")
    say()


def _row(setting: "Setting") -> list[str]:
    from fedtd_fast.about.fields import spelled

    others = [f"With {flag}: {spelled(value)}." for flag, value in setting.other_defaults.items()]
    meaning = filter(None, [setting.meaning, *others, setting.values and f"[{setting.values}]"])
    # A long list would squeeze the meanings.
    default = text if len(text := spelled(setting.default)) <= LONGEST_DEFAULT else f"{text[:LONGEST_DEFAULT]}..."
    return [setting.name, default or "unset", " ".join(meaning)]
