"""`fedtd predict`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedtd_fast.cli.options import DataRoot, option
from fedtd_fast.errors import InputError

COLUMNS = ("id", "label", "confidence")
PAIR_COLUMNS = ("source", "target", "logit", "probability")
CERTIFIED, PROBABILITY = "certified", "probability."


def command(
    path: Annotated[str, typer.Argument(metavar="MODEL", help="A run's folder, or its model.safetensors.")],
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A name or a path. It needs no labels.")],
    out: Annotated[
        str | None, option("FILE", "The CSV file. Only earlier predictions are overwritten. [default: standard output]")
    ] = None,
    model: Annotated[str | None, option("FILE.py:NAME", "The code of a model of your own.")] = None,
    data_root: DataRoot = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="How to read it, as in data.id_column=name.")
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column for each class.")] = False,
    certified: Annotated[
        bool, typer.Option("--certified", help="Add a column: is the label proof against new edges? For fedtd-guard.")
    ] = False,
    pairs: Annotated[str | None, option("FILE", "For a model of links: a table with two node ids in each row.")] = None,
) -> None:
    """Label every node of a graph or every graph of a set, or score pairs of nodes, with a saved model."""
    from fedtd_fast.cli.printing import printable
    from fedtd_fast.config import Config

    config = Config.from_options({"dataset": dataset, "model": model, "data_root": data_root, "set": assignments})
    target = None if out is None else _target(out, COLUMNS if pairs is None else PAIR_COLUMNS)
    if pairs is not None and certified:
        raise InputError("--certified is for the labels of nodes, and no guard certifies links.")

    from fedtd_fast.studies.results import csv_text, write_csv

    with contextlib.redirect_stdout(sys.stderr):
        rows, notes = _labels(path, config, certified, probabilities) if pairs is None else _pairs(path, config, pairs)
    if target is not None:
        write_csv(target, rows)
    else:
        text = csv_text(rows)
        if sys.stdout.isatty():
            print(printable(text.replace("\r\n", "\n")), end="")
        else:
            sys.stdout.buffer.write(text.encode(errors="replace"))
    saved = f"Saved {len(rows):,} {'labels' if pairs is None else 'scores'} to {out}"
    for line in [*(f"Note: {note}" for note in notes), *[saved] * bool(target)]:
        print(printable(line), file=sys.stderr)


def _labels(path: str, config: Any, certified: bool, probabilities: bool) -> tuple[list[dict[str, Any]], list[str]]:
    from fedtd_fast.engine.predict import label_graph

    found = label_graph(path, config, certify=certified)
    values = zip(found.ids, found.labels, (round(percent, 2) for percent in found.confidence), strict=True)
    rows: list[dict[str, Any]] = [dict(zip(COLUMNS, row, strict=True)) for row in values]
    for row, safe in zip(rows, found.certified or (), strict=certified):
        row[CERTIFIED] = safe
    if probabilities:
        names = [PROBABILITY + name for name in found.class_names]
        for row, shares in zip(rows, found.probabilities.tolist(), strict=True):
            row.update(zip(names, shares, strict=True))
    return rows, found.notes


def _pairs(path: str, config: Any, pairs: str) -> tuple[list[dict[str, Any]], list[str]]:
    from fedtd_fast.engine.predict_links import score_pairs

    found = score_pairs(path, config, pairs)
    values = zip(found.sources, found.targets, found.logits, found.probabilities, strict=True)
    return [dict(zip(PAIR_COLUMNS, row, strict=True)) for row in values], found.notes


def _target(name: str, columns: tuple[str, ...]) -> Path:
    """Only earlier predictions are overwritten, so that a slip cannot destroy the graph's own table."""
    from fedtd_fast.storage.files import writing

    path, header = Path(os.path.realpath(os.path.expanduser(name))), ",".join(columns).encode()
    with writing(path):
        if path.exists():
            if not path.is_file():
                raise InputError(f"--out must name a file, but got {name!r}.")
            with path.open("rb") as file:
                first = file.readline(2 * len(header)).rstrip().replace(b'"', b"")
                extended = tuple(header + f",{name}".encode() for name in (CERTIFIED, PROBABILITY))
                if first not in (b"", header) and not first.startswith(extended):
                    raise InputError(f"{name} exists and does not hold predictions. Choose another name, or remove it.")
    return path
