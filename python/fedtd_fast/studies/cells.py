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
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.config import Config, flat_options
from fedtd_fast.defenses import stages
from fedtd_fast.engine import preflight
from fedtd_fast.engine.methods import build_defense, build_method
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import implied_options, source_of
from fedtd_fast.settings import canonical
from fedtd_fast.studies.definition import CODE_OPTIONS, Definition, Level, Options, without_folders
from fedtd_fast.studies.level_field import LevelField

MAX_CELLS = 100_000
_DEFAULTS = settings.values_of(Config())
_DEALING = ("dataset", "task", "data", "partition", "clients")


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
    def needs_this_process(self) -> bool:
        """Whether it has a class or an object that no worker could import."""
        return any(user_code.KEPT in (self.get(option) or "") for option in CODE_OPTIONS)

    @property
    def shared_work(self) -> str:
        """Equal for cells that have one partition, trigger and warm-up."""
        return canonical({name: value for name, value in self.options.items() if name.split(".")[0] != "defense"})


class Planner:
    """Makes cells. It loads each method once, which for a user's file also fixes the code that keys are made from."""

    def __init__(self) -> None:
        self._load = functools.cache(self._load_methods)
        self._sources: dict[type, str | None] = {}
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
        for text in planned[0][0].upgrade_warnings(_with_earlier_values(*planned[0]).set):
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
        config = _as_a_run_spells(_with_earlier_values(config, methods), methods)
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
        identity = [named, trial, [*filter(None, map(self._sources.get, methods.values()))]]
        key = hashlib.sha256(canonical(identity).encode()).hexdigest()[:20]
        places = {axis: values.get(axis, at) if options.get(axis) == at else at for axis, at in axes.items()}
        return Cell(key, chosen, places, trial)

    def _load_methods(self, *names: str) -> dict[str, type]:
        methods = preflight.load_methods(*names)
        self._sources |= {cls: _users_source(cls) for cls in methods.values() if cls not in self._sources}
        return methods

    def _resolve(self, options: Options) -> tuple[Config, dict[str, type]]:
        config = Config.from_options(options)
        for name in preflight.METHOD_OPTIONS:
            if not isinstance(getattr(config, name), str | None):
                chains = ", and a chain is written a+b" * (name == "defense")
                raise InputError(
                    f"{name} must be one name, but got {getattr(config, name)!r}. Lists go under [grid]{chains}."
                )
        preflight.check_names(config)
        config = preflight.with_methods_named(config)
        return config, self._load(*(getattr(config, name) for name in preflight.METHOD_OPTIONS))

    def _lacking(self, options: Options) -> set[str]:
        config, methods = self._resolve(options)
        return {name for name in config.set if not _meant_by(name, config, methods)}


def require_within_limit(count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"the study has {count:,} cells, past the limit of {MAX_CELLS:,}. Split it in several.")


def _combinations(definition: Definition) -> Iterator[tuple[Options, dict[str, Level]]]:
    for grid in definition.grids:
        for levels in itertools.product(*grid.values()):
            options = definition.base | {name: value for level in levels for name, value in level.options.items()}
            yield options, dict(zip(grid, levels, strict=True))


def _with_earlier_values(config: Config, methods: Mapping[str, type]) -> Config:
    """A study whose options an earlier release saved has that release's values, like a run."""
    if config.upgrade is None:
        return config
    known = {f"{group}.{name}" for group, cls in methods.items() for name in settings.names_of(cls)}
    earlier = {name: value for name, value in config.upgrade.values.items() if name in known}
    return dataclasses.replace(config, set=earlier | config.set, upgrade=None)


def _meant_by(name: str, config: Config, methods: Mapping[str, type]) -> list[str]:
    """The cell's settings that a name stands for. `defense.tau` is that of each stage that has one, and
    `defense.fedtd.tau` is FedTD's, alone or in a chain."""
    group, _, setting = name.rpartition(".")
    if not name.startswith("defense."):
        return [name] * (group not in methods or setting in settings.names_of(methods[group]))
    keys, stage = stages.keys(stages.split(config.defense)), group.removeprefix("defense").replace("_", "")
    groups = {key: f"defense.{key}" if len(keys) > 1 else "defense" for key in keys}
    named = (own for key, own in groups.items() if stage in ("", f".{key.replace('_', '')}"))
    return [f"{own}.{setting}" for own in named if own not in methods or setting in settings.names_of(methods[own])]


def _as_a_run_spells(config: Config, methods: Mapping[str, type]) -> Config:
    """A setting that names its defense wins over one that does not. One that stands for nothing stays, as a mistake."""
    names = sorted(config.set, key=lambda name: name.count("."))
    spelled = {own: config.set[name] for name in names for own in _meant_by(name, config, methods) or [name]}
    return dataclasses.replace(config, set=spelled)


def _as_read(config: Config, methods: Mapping[str, type]) -> Options:
    """Checks the settings and the chain, and returns the settings as their methods hold them."""
    sources: dict[str, Any] = {
        group: cls for group, cls in methods.items() if not group.startswith(("data", "defense"))
    }
    if config.attack.startswith(user_code.KEPT):
        sources["attack"] = ATTACKS.load(config.attack)
    built = (settings.values_of(build_method(config, source, group), group) for group, source in sources.items())
    of_data = settings.values_of(source_of(config), "data")
    of_defenses = {f"defense.{name}": value for name, value in build_defense(config, None).settings.items()}
    return {name: value for values in built for name, value in values.items()} | of_data | of_defenses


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
    module = sys.modules.get(method.__module__)
    return None if module is None or module.__name__.startswith("fedtd_fast.") else user_code.fingerprint(module)


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
