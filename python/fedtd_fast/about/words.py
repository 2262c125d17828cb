"""Finds the words for a class in the TOML files."""

import functools
import tomllib
from pathlib import Path
from typing import Any


def own(cls: type) -> dict[str, Any]:
    """Empty for a class that is not ours."""
    top, package, *rest = *cls.__module__.split("."), cls.__name__
    return _file(package).get(".".join(rest), {}) if top == "fedtd_fast" else {}


def meanings(cls: type) -> dict[str, str]:
    return {name: text for parent in reversed(cls.__mro__) for name, text in own(parent).get("settings", {}).items()}


def gathered(cls: type, key: str) -> list[str]:
    """The class's own list, and those of the bases that it shares with other methods."""
    tables = (own(parent) for parent in cls.__mro__ if parent is cls or "summary" not in own(parent))
    return [text for table in tables for text in table.get(key, ())]


@functools.cache
def _file(package: str) -> dict[str, Any]:
    path = Path(__file__).with_name(f"{package}.toml")
    return tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
