"""Which format a folder holds, and where its files are."""

import fnmatch
import os
from pathlib import Path
from typing import Any

from fedtd_fast.data import TABLE_ENDINGS, formats
from fedtd_fast.errors import InputError

NODES, EDGES = ([stem + ending for ending in TABLE_ENDINGS] for stem in ("nodes", "edges"))
# The files that give a format away.
SIGNS = {
    "tables": [*NODES, *EDGES],
    "linqs": ["*.content", "*.cites"],
    "geom-gcn": ["out1_*.txt"],
    "ogb": ["edge.csv.gz", "edge.csv"],
    "tu": ["*_a.txt", "*_graph_indicator.txt", "*_graph_labels.txt"],
}


def path_of(dataset: Any) -> Path:
    return Path(os.path.expanduser(dataset))


def visible(folder: Path) -> list[Path]:
    """Without what systems and editors leave behind."""
    with formats.reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "~$")))


def format_of(folder: Path) -> str:
    """A key of `SIGNS`, or "images"."""
    if name := _graph_format(graph_folder(folder)):
        return name
    if any(path.is_dir() for path in visible(folder)):
        return "images"
    raise InputError(
        f"cannot read {folder}: a folder must hold the tables nodes and edges (CSV, TSV or Parquet), LINQS, Geom-GCN, "
        "OGB or TU files, or a folder of images for each class. For one .npz graph or one table, name the file itself."
    )


def graph_folder(folder: Path) -> Path:
    """OGB and PyTorch Geometric keep their files one level down."""
    return folder / "raw" if (folder / "raw").is_dir() and not _graph_format(folder) else folder


def optional_file(folder: Path, *patterns: str) -> Path | None:
    """Letter case is ignored."""
    found = _matching(folder, *patterns)
    if len(found) > 1:
        raise formats.unreadable(folder, f"it has both {found[0].name} and {found[1].name}. Keep one of them there.")
    return found[0] if found else None


def one_file(folder: Path, *patterns: str) -> Path:
    if not (path := optional_file(folder, *patterns)):
        raise formats.unreadable(folder, f"it has no file {' or '.join(patterns)}.")
    return path


def _graph_format(folder: Path) -> str | None:
    return next((name for name, patterns in SIGNS.items() if _matching(folder, *patterns)), None)


def _matching(folder: Path, *patterns: str) -> list[Path]:
    files = (path for path in visible(folder) if any(fnmatch.fnmatchcase(path.name.lower(), each) for each in patterns))
    return [path for path in files if path.is_file()]
