"""A dataclass's fields as settings: each one's default, the values that it takes, and its meaning."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter

from fedtd_fast.about import words

# Bounds from here up only keep a number within its type.
UNBOUNDED = 2**31
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "and below"}
_TYPES = {"boolean": "true or false", "string": "text", "array": "a list, as in a,b"}


@dataclass(frozen=True)
class Setting:
    """A default of None depends on the run, as `meaning` says. `other_defaults` has those that differ from it."""

    name: str
    default: Any
    other_defaults: dict[str, Any]
    choices: list[str]
    values: str
    meaning: str


def settings_of(cls: type, group: str, usual: Mapping[str, Any], paper: Mapping[str, Any]) -> list[Setting]:
    """`usual` and `paper` replace the class's defaults under the two protocols. Its own fields come first."""
    hints, meanings, found = get_type_hints(cls, include_extras=True), words.meanings(cls), {}
    for field in (field for field in dataclasses.fields(cls) if field.init):
        plain = None if field.default is dataclasses.MISSING else field.default
        default, forms = usual.get(field.name, plain), _forms(hints[field.name])
        others = {"--protocol paper": paper.get(field.name, plain)}
        found[field.name] = Setting(
            f"{group}.{field.name}",
            default,
            {flag: value for flag, value in others.items() if value != default},
            [str(choice) for form in forms for choice in _choices(form)],
            "; ".join(filter(None, map(_described, forms))),
            meanings.get(field.name, ""),
        )
    declared = dict.fromkeys(name for parent in cls.__mro__ for name in vars(parent).get("__annotations__", ()))
    return [found[name] for name in declared if name in found]


def spelled(value: Any) -> str:
    """As it is typed after `--set`. An unset value is empty."""
    if isinstance(value, tuple | list):
        return ",".join(map(spelled, value))
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def _forms(hint: Any) -> list[dict[str, Any]]:
    """The JSON schema of each type that the setting may have."""
    try:
        schema = TypeAdapter(hint).json_schema()
    except PydanticUserError:
        return []
    return schema.get("anyOf", [schema])


def _choices(form: Mapping[str, Any]) -> list[Any]:
    return form.get("enum", [form["const"]] if "const" in form else [])


def _described(form: Mapping[str, Any]) -> str:
    if choices := _choices(form):
        return ", ".join(map(spelled, choices))
    if form.get("type") not in ("integer", "number"):
        return _TYPES.get(form.get("type", ""), "")
    bounds = [f"{word} {form[key]:,.10g}" for key, word in _BOUNDS.items() if abs(form.get(key, UNBOUNDED)) < UNBOUNDED]
    return " ".join(["a whole number" if form["type"] == "integer" else "a number", *bounds])
