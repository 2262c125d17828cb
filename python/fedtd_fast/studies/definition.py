"""A study as its TOML file gives it: base options, grids of axes, and a search."""

import csv
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from fedtd_fast import settings
from fedtd_fast.config import SECTIONS, flat_options
from fedtd_fast.defenses import stages
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.settings import Index
from fedtd_fast.storage.files import read_toml
from fedtd_fast.studies import PRESETS, objects, preset_names

Options = dict[str, Any]
# These may name the user's code, as `file.py:Class`.
CODE_OPTIONS = ("model", "attack", "defense")


@dataclass(frozen=True)
class Level:
    """One value of an axis: what a table of results calls it, and the options that it sets."""

    shown: Any
    options: Options


Grid = dict[str, list[Level]]


@dataclass
class Search:
    """`spaces` maps a defense to the values to try for its settings. `using` changes options in the trials only."""

    seeds: list[Index] = field(default_factory=lambda: [1000])
    metric: Literal["balanced", "accuracy", "failure_rate"] = "balanced"
    using: Options = field(default_factory=dict)
    spaces: dict[str, dict[str, list[Any]]] = field(default_factory=dict)

    def space_of(self, defense: str) -> dict[str, list[Any]]:
        """A chain that has no space of its own has those of its stages."""
        names = stages.split(defense)
        if (own := self.spaces.get(without_folders(defense).lower())) or len(names) == 1:
            return own or {}
        return {
            setting.replace("defense.", f"defense.{key}.", 1): values
            for name, key in zip(names, stages.keys(names), strict=True)
            for setting, values in self.space_of(name).items()
        }


@dataclass(frozen=True)
class Definition:
    name: str
    description: str
    quick: bool
    base: Options
    grids: list[Grid]
    search: Search


def read_definition(
    source: str | os.PathLike[str],
    *,
    quick: bool = False,
    overrides: Mapping[str, Any] | None = None,
    axes: Mapping[str, list[Any]] | None = None,
    typed_axes: Mapping[str, str] | None = None,
) -> Definition:
    """`source` is a preset's name or a file. `overrides` fix options in every cell, and `axes` replace the file's.

    So do `typed_axes`, whose values stand between commas, as on a command line.
    """
    path = _locate(os.fspath(source))
    whole = _lowered(read_toml(path))
    if not whole:
        raise InputError(f"{path} holds no options.")
    if quick and "quick" not in whole:
        raise InputError(f"{path.name} has no [quick] table, so it has no quick size.")
    description, small = str(whole.pop("description", "")), _lowered(_table("quick", whole.pop("quick", {})))
    grids, search, seeds = _grids(whole.pop("grid", {})), whole.pop("search", {}), _seeds(whole)
    if seeds and ("seed" in whole or any("seed" in grid for grid in grids)):
        raise InputError("the seeds are given twice: keep `seeds`, and remove `seed`.")
    grids = _replaced(grids, seeds)
    base = flat_options(whole)
    if quick:
        search = small.pop("search", search)
        grids = _replaced(_replaced(grids, _grid(small.pop("grid", {}))), _seeds(small))
        base, grids = _fixed(base, grids, flat_options(small))
    base, grids, searching = _beside(path.parent, base, grids, _search(search))
    chosen = {**(axes or {}), **{axis: _split(text, axis, grids) for axis, text in (typed_axes or {}).items()}}
    base, grids = _fixed(base, _replaced(grids, _grid(chosen)), plain_options(flat_options(overrides or {})))
    return Definition(path.stem, description, quick, base, grids, searching)


def without_folders(name: str) -> str:
    """A method's name, or a chain's, with each of the user's files named alone."""
    return _with_files(name, os.path.basename)


def _with_files(name: str, change: Callable[[str], str]) -> str:
    parts = (part.rpartition(":") for part in (stages.split(name) if ".py:" in name else [name]))
    return "+".join(f"{change(file) if file.endswith('.py') else file}{colon}{rest}" for file, colon, rest in parts)


def _beside(folder: Path, base: Options, grids: list[Grid], search: Search) -> tuple[Options, list[Grid], Search]:
    """The user's files are looked for beside the study's file, and then from the working folder."""

    def found(file: str) -> str:
        is_there = (folder / file).is_file() and not folder.samefile(os.curdir)
        return os.path.abspath(folder / file) if is_there else file

    def located(options: Options) -> Options:
        named = {name: value for name, value in options.items() if name in CODE_OPTIONS and isinstance(value, str)}
        return options | {name: _with_files(value, found) for name, value in named.items()}

    moved = [
        {axis: [Level(at.shown, located(at.options)) for at in levels] for axis, levels in grid.items()}
        for grid in grids
    ]
    return located(base), moved, replace(search, using=located(search.using))


def typed(text: str) -> Any:
    """A number or a switch as the study's file would give it, so that both name the same cell."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        value = None
    return value if isinstance(value, int | float | list) else text.strip()


def _split(text: str, axis: str, grids: list[Grid]) -> list[Any]:
    """A comma parts two values, unless it is in double quotes or in one of the axis's labels."""

    def parts(line: str) -> tuple[str, ...]:
        return tuple(part.strip() for part in next(csv.reader([" ".join(line.splitlines())], skipinitialspace=True)))

    shown = (level.shown for grid in grids for level in grid.get(axis, ()))
    labels = {parts(label): label for label in shown if isinstance(label, str) and "," in label}
    values, rest = [], parts(text) or ("",)
    while rest:
        taken = max((known for known in labels if rest[: len(known)] == known), key=len, default=rest[:1])
        values.append(labels[taken] if taken in labels else typed(taken[0]))
        rest = rest[len(taken) :]
    return values


def _locate(source: str) -> Path:
    if source.lower() in preset_names() and not os.path.isfile(source):
        return PRESETS / f"{source.lower()}.toml"
    if os.path.isfile(source) or source.lower().endswith(".toml"):
        return Path(source)
    raise unknown_name("study", source, preset_names())


def _grids(written: Any) -> list[Grid]:
    """Each later [[grid]] is the first with some axes replaced or added."""
    grids = [_grid(table) for table in (written if isinstance(written, list) and written else [written])]
    return [grids[0] | grid for grid in grids]


def _seeds(table: dict[str, Any]) -> Grid:
    return _grid({"seed": table.pop("seeds")}) if "seeds" in table else {}


def _grid(table: Any) -> Grid:
    axes = {"seed" if name == "seeds" else name: values for name, values in flat_options(_table("grid", table)).items()}
    return {axis: [_level(axis, value) for value in _values(axis, values)] for axis, values in axes.items()}


def _level(axis: str, value: Any) -> Level:
    if not isinstance(value, dict):
        return Level(*objects.spelled_out(axis, value)) if _is_object(axis, value) else Level(value, {axis: value})
    options = plain_options(flat_options(value))
    label = options.pop("label", None)
    described = ", ".join(f"{name}={entry}" for name, entry in options.items()) or "default"
    return Level(described if label is None else label, options)


def _is_object(option: str, value: Any) -> bool:
    is_chain = option == "defense" and isinstance(value, list)
    return is_chain or (option in CODE_OPTIONS and not isinstance(value, str | int | float | list | None))


def plain_options(options: Options) -> Options:
    """With names and settings in the place of classes, objects and lists of defenses."""
    spelled = (objects.spelled_out(name, value)[1] for name, value in options.items() if _is_object(name, value))
    rest = {name: value for name, value in options.items() if not _is_object(name, value)}
    return {name: value for found in spelled for name, value in found.items()} | rest


def _replaced(grids: list[Grid], axes: Grid) -> list[Grid]:
    """A value that is the label of one of the file's levels stands for that level."""
    known = {(axis, str(level.shown)): level for grid in grids for axis, levels in grid.items() for level in levels}
    chosen = {axis: [known.get((axis, str(level.shown)), level) for level in levels] for axis, levels in axes.items()}
    return [grid | chosen for grid in grids]


def _fixed(base: Options, grids: list[Grid], options: Options) -> tuple[Options, list[Grid]]:
    """The options win over the base and over axes of their names. To overrule another axis would falsify its labels."""
    kept = [{axis: levels for axis, levels in grid.items() if axis not in options} for grid in grids]
    for grid in kept:
        setters = dict.fromkeys(options, "for every cell")
        for axis, levels in grid.items():
            for name in {name for level in levels for name in level.options}:
                if name in setters:
                    raise InputError(f"{name} is set both by the axis {axis} and {setters[name]}. Keep one of them.")
                setters[name] = f"by the axis {axis}"
    return base | options, kept


def _search(written: Any) -> Search:
    table = _lowered(_table("search", written))
    spaces = {name: dict(_space(space)) for name, space in table.items() if name != "using" and isinstance(space, dict)}
    own = {name: value for name, value in table.items() if name not in spaces}
    search = settings.build(Search, own | {"spaces": {without_folders(at): spaces[at] for at in spaces}}, "search")
    _values("search.seeds", search.seeds)
    search.using = flat_options(search.using)
    return search


def _space(table: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, values in flat_options(table).items():
        if "." in name and name.partition(".")[0] in {*SECTIONS} - {"defense"}:
            raise InputError(f"a search chooses only a defense's own settings, but got {name}.")
        yield f"defense.{name.removeprefix('defense.')}", _values(name, values)


def _values(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise InputError(f"{name} must be a list of at least one value, in [brackets], but got {values!r}.")
    return values


def _table(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a table, written [{name}], but got {value!r}.")
    return value


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    lowered = {name.lower(): value for name, value in table.items()}
    if len(lowered) < len(table):
        raise InputError(f"a name is given twice, in different letter case, among {', '.join(table)}.")
    return lowered
