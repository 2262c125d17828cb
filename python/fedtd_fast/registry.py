"""Names to implementations. Nothing is imported until it is asked for, so listing names is instant."""

import importlib.util
import pkgutil
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from fedtd_fast.errors import InputError, unknown_name


class Registry:
    """Built-in names map to `module:attribute` within `package`.

    An extensible registry also takes the entry points of the group named like `package`, and the user's own
    `file.py:Class` or `module:Class`.
    """

    def __init__(self, what: str, package: str, builtin: Mapping[str, str], *, extensible: bool = False) -> None:
        self._what = what
        self._package = package
        self._builtin = {name: f"{package}.{target}" for name, target in builtin.items()}
        self._extensible = extensible

    def __contains__(self, name: str) -> bool:
        return name in self._builtin or name in self._targets()

    def names(self) -> list[str]:
        return list(self._targets())

    def load(self, name: str) -> Any:
        if self._extensible and ":" in name:
            return self._load_users(name)
        if name not in self:
            raise unknown_name(self._what, name, self.names())
        return pkgutil.resolve_name(self._builtin.get(name) or self._targets()[name])

    def _targets(self) -> dict[str, str]:
        points = entry_points(group=self._package) if self._extensible else ()
        return self._builtin | {point.name: point.value for point in points if point.name not in self._builtin}

    def _load_users(self, name: str) -> Any:
        source, _, attribute = name.rpartition(":")
        try:
            module = _import_file(Path(source), module_name(name)) if source.endswith(".py") else import_module(source)
            return getattr(module, attribute)
        except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
            raise InputError(f"cannot load the {self._what} {name!r}: {error}") from error


def module_name(name: str) -> str:
    """The module that `file.py:Class` or `module:Class` is loaded as."""
    source = name.rpartition(":")[0]
    return f"fedtd_user_{Path(source).stem}" if source.endswith(".py") else source


def _import_file(path: Path, module_name: str) -> Any:
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    # Dataclasses look their module up while they are being defined.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
