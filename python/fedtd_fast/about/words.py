"""Finds the words for a class in the TOML files, and those for its settings in its source."""

import ast
import functools
import inspect
import itertools
import textwrap
import tomllib
from pathlib import Path
from typing import Any


def own(cls: type) -> dict[str, Any]:
    """Empty for a class that is not ours."""
    top, package, *rest = *cls.__module__.split("."), cls.__name__
    return _file(package).get(".".join(rest), {}) if top == "fedtd_fast" else {}


def meanings(cls: type) -> dict[str, str]:
    """The docstring under each field, which a subclass inherits."""
    return {name: text for parent in reversed(cls.__mro__) for name, text in _field_docstrings(parent).items()}


def gathered(cls: type, key: str) -> list[str]:
    """The class's own list, and those of the bases that it shares with other methods."""
    tables = (own(parent) for parent in cls.__mro__ if parent is cls or "summary" not in own(parent))
    return [text for table in tables for text in table.get(key, ())]


@functools.cache
def _field_docstrings(cls: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError):  # Built in, or typed at a prompt.
        return {}
    found = {}
    for pair in itertools.pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


@functools.cache
def _file(package: str) -> dict[str, Any]:
    path = Path(__file__).with_name(f"{package}.toml")
    return tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
