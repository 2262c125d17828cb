"""The cells of a study: one run each, checked, and named by everything that decides its result."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedtd_fast import settings, user_code
from fedtd_fast.config import Config, flat_options
from fedtd_fast.engine import preflight
from fedtd_fast.engine.methods import build_method
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import implied_options
from fedtd_fast.settings import canonical
from fedtd_fast.studies.definition import CODE_OPTIONS, Definition, Level, Options, without_folders
from fedtd_fast.studies.level_field import LevelField

MAX_CELLS = 100_000
_DEFAULTS = settings.values_of(Config())
_DEALING = ("dataset", "data", "partition", "clients")


@dataclass(frozen=True)
class Cell:
    """`options` holds those that differ from the defaults, and `axes` the cell's place on each axis that affects it.

    A `trial` belongs to a search, and is scored on validation data.
    """

    key: str
    options: Options
    axes: dict[str, Any] = field(default_factory=dict)
    trial: bool = False

    def get(self, name: str) -> Any:
        return self.options.get(name, _DEFAULTS.get(name))

    @property
    def shared_work(self) -> str:
        """Equal for cells that have one partition, trigger and warm-up."""
        return canonical({name: value for name, value in self.options.items() if name.split(".")[0] != "defense"})


class Planner:
    """Makes cells. It loads each method once, which for a user's file also fixes the code that keys are made from."""

    def __init__(self) -> None:
        self._load = functools.cache(preflight.load_methods)
        self._source = functools.cache(_users_source)
        self._implied = functools.cache(lambda dealing: implied_options(json.loads(dealing)))
        self._field = LevelField([], searched=False)

    def cells(self, definition: Definition) -> list[Cell]:
        """In the order of the grids, without repeats. A setting applies to the cells whose method has it."""
        require_within_limit(sum(math.prod(map(len, grid.values())) for grid in definition.grids))
        combinations = list(_combinations(definition))
        lacking = [self._lacking(options) for options, _ in combinations]
        # A setting that no method has is a mistake, and stays to be reported.
        used = {
            name for (options, _), lacks in zip(combinations, lacking, strict=True) for name in options.keys() - lacks
        }
        placed = []
        for (options, levels), lacks in zip(combinations, lacking, strict=True):
            dropped = lacks & used
            idle = {axis for axis, level in levels.items() if level.options and level.options.keys() <= dropped}
            placed.append((_without(options, dropped), {axis: at.shown for axis, at in _without(levels, idle).items()}))
        planned = [self._resolve(options) for options, _ in placed]
        for text in planned[0][0].upgrade_warnings(_spelled_out(*planned[0]).set):
            logging.getLogger(__name__).warning(text)
        searched = any(definition.search.space_of(config.defense) for config, _ in planned)
        self._field = LevelField(planned, searched=searched)
        cells: dict[str, Cell] = {}
        for options, axes in placed:
            cell = self.cell(options, axes)
            meant = {name: _whole(value) for name, value in cell.options.items() if name != "data_root"}
            cells.setdefault(canonical(meant), cell)
        return list(cells.values())

    def cell(self, options: Options, axes: dict[str, Any], *, trial: bool = False) -> Cell:
        config, methods = self._resolve(options)
        config = _spelled_out(config, methods)
        config = dataclasses.replace(config, set=config.set | self._field.settings(config, methods, trial=trial))
        read = _as_read(config, methods)
        # Text becomes what a file would give.
        typed = {name: _typed(value, read[name]) for name, value in config.set.items() if name in read}
        config = dataclasses.replace(config, set=config.set | typed)
        dealing = {name: value for name, value in options.items() if name.split(".")[0] in _DEALING}
        config = dataclasses.replace(config, **self._implied(canonical(dealing)))
        values = flat_options(settings.values_of(config))
        chosen = {name: value for name, value in values.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}
        # Where the data lie does not matter: the store compares their contents.
        named = _without(chosen, {"data_root"})
        # Nor does it matter where the user's code lies.
        named |= {option: without_folders(named[option]) for option in CODE_OPTIONS if option in named}
        identity = [named, trial, [*filter(None, map(self._source, methods.values()))]]
        key = hashlib.sha256(canonical(identity).encode()).hexdigest()[:20]
        places = {axis: values[axis] if axis in options and options[axis] == at else at for axis, at in axes.items()}
        return Cell(key, chosen, places, trial)

    def _resolve(self, options: Options) -> tuple[Config, dict[str, type]]:
        config = Config.from_options(options)
        for name in preflight.METHOD_OPTIONS:
            if not isinstance(getattr(config, name), str | None):
                raise InputError(f"{name} must be one name, but got {getattr(config, name)!r}. Lists go under [grid].")
        preflight.check_names(config)
        config = preflight.with_methods_named(config)
        return config, self._load(*(getattr(config, name) for name in preflight.METHOD_OPTIONS))

    def _lacking(self, options: Options) -> set[str]:
        config, methods = self._resolve(options)
        return {
            f"{section}.{name}"
            for section, method in methods.items()
            for name in config.section(section).keys()
            - {entry.name for entry in dataclasses.fields(method) if entry.init}
        }


def require_within_limit(count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"the study has {count:,} runs, past the limit of {MAX_CELLS:,}. Split it in several.")


def _combinations(definition: Definition) -> Iterator[tuple[Options, dict[str, Level]]]:
    for grid in definition.grids:
        for levels in itertools.product(*grid.values()):
            options = definition.base | {name: value for level in levels for name, value in level.options.items()}
            yield options, dict(zip(grid, levels, strict=True))


def _spelled_out(config: Config, methods: Mapping[str, type]) -> Config:
    """A study whose options an earlier release saved has that release's values, like a run."""
    if config.upgrade is None:
        return config
    known = {f"{group}.{name}" for group, cls in methods.items() for name in settings.names_of(cls)}
    earlier = {name: value for name, value in config.upgrade.values.items() if name in known}
    return dataclasses.replace(config, set=earlier | config.set, upgrade=None)


def _as_read(config: Config, methods: Mapping[str, type]) -> Options:
    """Checks the settings, and returns them as their methods hold them."""
    built = (settings.values_of(build_method(config, cls, group), group) for group, cls in methods.items())
    return {name: value for values in built for name, value in values.items()}


def _typed(written: Any, read: Any) -> Any:
    if not isinstance(written, str) or isinstance(read, str):
        return written
    if isinstance(read, bool | list | tuple):
        return read if isinstance(read, bool) else list(read)
    # A class's name is read as a number too.
    with contextlib.suppress(ValueError):
        if float(written) == read:
            return int(written) if written.strip().lstrip("+-").isdigit() else float(written)
    return written


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _users_source(method: type) -> str | None:
    """Editing one's own attack, defense or model, or a module that it imports, changes the key as a setting does."""
    if method.__module__.startswith("fedtd_fast."):
        return None
    return user_code.fingerprint(sys.modules[method.__module__])


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
