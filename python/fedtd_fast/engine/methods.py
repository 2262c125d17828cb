"""From the options `attack` and `defense`, as names, classes or objects, to instances with their settings."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from fedtd_fast import settings
from fedtd_fast.attacks import ATTACKS_BY_KIND, DEFAULT_ATTACKS
from fedtd_fast.attacks.base import Attack
from fedtd_fast.config import Config, Kind
from fedtd_fast.data.classes import class_number
from fedtd_fast.defenses import DEFAULT_DEFENSES, DEFENSES, ON_THE_SUM, stages
from fedtd_fast.defenses.base import Defense
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.errors import InputError
from fedtd_fast.registry import Registry
from fedtd_fast.tasks import TASKS
from fedtd_fast.training.hooks import Method, forked, refuse_lost_hooks

# An object's settings of other types are the user's own business.
PLAIN = bool | int | float | str | None


def build_defense(config: Config, kind: Kind | None) -> Chain:
    """With no `kind`, it is not checked against the data's."""
    choices = stages.split(DEFAULT_DEFENSES[kind or "graph"] if config.defense is None else config.defense)
    names = [name_of(choice, DEFENSES) for choice in choices]
    keys, built = stages.keys(names), []
    for choice, key, given in zip(
        choices, keys, stages.settings_by_stage(config.section("defense"), keys), strict=True
    ):
        section = "defense" if len(choices) == 1 else f"defense.{key}"
        own = dataclasses.replace(config, set={f"{section}.{name}": value for name, value in given.items()})
        built.append(_build(own, _loaded(choice, DEFENSES, Defense, kind), section))
    for name, stage in zip(names, built, strict=True) if config.secure_aggregation else ():
        if why := stage.under_secure_aggregation():
            raise InputError(
                f"the defense {name!r} cannot work under secure aggregation: {why}, but the server gets only the sum. "
                f"These can: {', '.join(ON_THE_SUM)}."
            )
    return Chain(built, names)


def build_attack(config: Config, kind: Kind, class_names: Sequence[str] | None = None) -> tuple[Attack, str]:
    """The attack and its name."""
    registry, choice = ATTACKS_BY_KIND[kind], DEFAULT_ATTACKS[kind] if config.attack is None else config.attack
    source, defaults = _loaded(choice, registry, Attack, kind), TASKS.load(kind).defaults(config, "attack")
    attack = build_method(config, source, "attack", defaults, class_names)
    refuse_lost_hooks(type(attack))
    attack.settle_knowledge()
    return attack, name_of(choice, registry)


def name_of(choice: Any, registry: Registry | None = None) -> str:
    """A name that finds the same class again, and that is the built-in one where there is one."""
    if isinstance(choice, str):
        return choice
    if not isinstance(choice, type | Method):
        return f"<{type(choice).__name__}>"
    cls = choice if isinstance(choice, type) else type(choice)
    return (registry and registry.name_of(cls)) or f"{cls.__module__}:{cls.__qualname__}"


def _loaded(choice: Any, registry: Registry, base: Any, kind: Kind | None) -> Any:
    source, what = registry.load(choice) if isinstance(choice, str) else choice, base.__name__.lower()
    if not issubclass(source if isinstance(source, type) else type(source), base):
        raise InputError(f"{what} must be a name, a subclass of {base.__name__} or an instance, but got {choice!r}.")
    if kind is not None and kind not in source.kinds:
        why = getattr(source, "limited_because", "") or f"it is only for {' or '.join(source.kinds)} data"
        name = name_of(choice, registry)
        raise InputError(f"the {what} {name!r} does not work on {kind} data: {why}.")
    return source


def build_method(
    config: Config,
    source: Any,
    section: str,
    defaults: Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
) -> Any:
    """From a class, or from an object. That is copied, so that it can serve another run from the same start.

    `attack.target` may name a class, which only the data can confirm.
    """
    if section != "attack" or (target := config.set.get("attack.target")) is None:
        return _build(config, source, section, defaults)
    if class_names is None:
        with contextlib.suppress(InputError):
            return _build(config, source, section, defaults)
    aimed = config.set | {"attack.target": 0 if class_names is None else class_number(target, class_names)}
    return _build(dataclasses.replace(config, set=aimed), source, section, defaults)


def _build(config: Config, source: Any, section: str, defaults: Mapping[str, Any] | None = None) -> Any:
    if isinstance(source, type):
        return config.build(source, section, defaults)
    method, given = forked(source), config.section(section)
    held = {name: getattr(method, name) for name in settings.names_of(method)}
    plain = {name: value for name, value in held.items() if isinstance(value, PLAIN)}
    vars(method).update(settings.checked(type(method), plain | given, section), state={})
    if given and hasattr(method, "__post_init__"):
        method.__post_init__()
    return method
