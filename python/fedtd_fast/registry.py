"""Names to implementations. Nothing is imported until it is asked for, so listing names is instant."""

import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from fedtd_fast import user_code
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

    def name_of(self, cls: type) -> str | None:
        """That of a built-in class."""
        target = f"{cls.__module__}:{cls.__qualname__}"
        return next((name for name, own in self._builtin.items() if own == target), None)

    def _targets(self) -> dict[str, str]:
        points = entry_points(group=self._package) if self._extensible else ()
        return self._builtin | {point.name: point.value for point in points if point.name not in self._builtin}

    def _load_users(self, name: str) -> Any:
        source, _, attribute = name.rpartition(":")
        try:
            return getattr(user_code.load(source), attribute)
        except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
            raise InputError(f"cannot load the {self._what} {name!r}: {error}") from error
