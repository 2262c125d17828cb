"""A report is passed on, and must not tell where its author keeps files."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any

from fedtd_fast.defenses import stages
from fedtd_fast.studies.results import SavedStudy

# These may be paths, as may any setting of the data.
_OPTIONS = ("dataset", "data", "data_root", "model", "attack", "defense")


def path_hider(study: SavedStudy) -> Callable[[Any], Any]:
    """Cuts the study's paths to their last parts, wherever they stand in a text, a list or a dictionary."""
    values = (
        part.rpartition(":")[0] if ".py:" in part else part
        for cell in study.cells
        for given in (cell.options, cell.result["config"] if cell.result else {})
        for name, value in given.items()
        if name.split(".")[0] in _OPTIONS and isinstance(value, str)
        for part in (stages.split(value) if name == "defense" and ".py:" in value else [value])
    )
    folders = [str(study.folder.absolute()), str(Path.home())]
    short = _shortened({path for path in (*values, *folders) if os.sep in path and PurePath(path).name})
    longest_first = "|".join(map(re.escape, sorted(short, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w…])(?:{longest_first or '(?!)'})(?![\w-])")

    def hide(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: short[match[0]], value) if os.sep in value else value
        if isinstance(value, dict):
            return {name: hide(part) for name, part in value.items()}
        return [*map(hide, value)] if isinstance(value, list) else value

    return hide


def without_paths(study: SavedStudy, hide: Callable[[Any], Any]) -> SavedStudy:
    def hidden(record: Any, *names: str) -> Any:
        return dataclasses.replace(record, **{name: hide(getattr(record, name)) for name in names})

    cells = [hidden(cell, "axes", "options", "result", "error") for cell in study.cells]
    return dataclasses.replace(hidden(study, "name", "description", "axes", "search"), cells=cells)


def _shortened(paths: Iterable[str]) -> dict[str, str]:
    """As many parts as tell a path from the others. The dots keep a folder called cora apart from Cora."""
    parts = {path: PurePath(path).parts for path in paths}

    def tail(own: tuple[str, ...]) -> str:
        others = set(parts.values()) - {own}
        kept = next((n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others)), len(own))
        return "/".join(["…", *own[-kept:]]).replace("///", "/")

    return {path: "~" if path == str(Path.home()) else tail(own) for path, own in parts.items()}
