"""A cell's options are plain values. This spells out a class, an object or a chain of them in such values."""

import contextlib
import inspect
import json
import sys
from typing import Any

from fedtd_fast import settings, user_code
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.defenses import DEFENSES, stages

REGISTRIES = {"attack": ATTACKS, "defense": DEFENSES}


def spelled_out(option: str, value: Any) -> tuple[str, dict[str, Any]]:
    """A label for the value of `model`, `attack` or `defense`, and the options that stand for it."""
    parts = [_part(option, part) for part in (stages.split(value) if option == "defense" else [value])]
    names = [name for name, _ in parts]
    prefixes = [f"{key}." for key in stages.keys(names)] if len(parts) > 1 else [""]
    given = {prefix + name: at for prefix, (_, own) in zip(prefixes, parts, strict=True) for name, at in own.items()}
    label = ", ".join(["+".join(name.rpartition(":")[2] for name in names), *(f"{at}={given[at]}" for at in given)])
    return label, {option: "+".join(names)} | {f"{option}.{name}": at for name, at in given.items()}


def _part(option: str, value: Any) -> tuple[str, dict[str, Any]]:
    """Its name, and its settings where they are not the class's defaults."""
    if isinstance(value, str):
        return value, {}
    is_object = not (inspect.isclass(value) or inspect.isfunction(value))
    maker = type(value) if is_object else value
    name = (option in REGISTRIES and REGISTRIES[option].name_of(maker)) or _importable_name(maker)
    changed = _changed_settings(value) if is_object else {}
    return (name, changed) if name and changed is not None else (user_code.keep(value, maker.__name__), {})


def _importable_name(maker: Any) -> str | None:
    """None for what a function, a notebook or a script's main block made."""
    module = sys.modules.get(maker.__module__)
    with contextlib.suppress(OSError, TypeError):
        is_found = getattr(module, maker.__name__, None) is maker
        if module and is_found and not inspect.getsource(maker)[0].isspace():
            file = inspect.getfile(module)
            return f"{file if module.__name__ == user_code.module_name(file) else module.__name__}:{maker.__name__}"
    return None


def _changed_settings(method: Any) -> dict[str, Any] | None:
    """None unless its class, given those as JSON, makes its equal."""
    with contextlib.suppress(Exception):
        usual = settings.values_of(type(method)())
        changed = {name: value for name, value in settings.values_of(method).items() if value != usual[name]}
        changed = json.loads(settings.canonical(changed))
        return changed if vars(settings.build(type(method), changed)) == vars(method) else None
    return None
