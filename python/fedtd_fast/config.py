"""The options of one federation. This file imports nothing heavy, so a mistake is reported at once."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ByteSize, Field

from fedtd_fast import settings
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.settings import Count, Index, Share
from fedtd_fast.storage import migrations
from fedtd_fast.storage.files import read_toml

# What is labelled: nodes, whole graphs, images, rows of a table, or pairs of nodes.
Kind = Literal["graph", "whole-graph", "image", "table", "links"]
SECTIONS = ("data", "partition", "model", "train", "attack", "defense")
MAX_CLIENTS = 1_000_000
MAX_THREADS = 1024

T = TypeVar("T")


@dataclass
class Config:
    """`None` stands for a default that depends on the data or the machine. `set` holds the dotted settings.

    A config that an earlier release saved has an `upgrade`.
    """

    dataset: Any = "synthetic"
    data_root: str | None = None
    partition: str = "iid"
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    malicious: Share = 0.3
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    model: Any = None
    attack: Any = None
    defense: Any = None
    rounds: Count = 100
    local_epochs: Annotated[int, Field(ge=1, le=100_000)] = 5
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    protocol: Literal["default", "paper"] = "default"
    eval_every: Index = 10
    device: str = "auto"
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] | None = None
    engine: Literal["auto", "native", "batched", "torch"] = "auto"
    memory_budget: Annotated[ByteSize, Field(gt=0)] | None = None
    keep_features: bool = False
    task: Literal["classes", "links"] = "classes"
    secure_aggregation: bool = False
    set: dict[str, Any] = field(default_factory=dict)
    format_version: int = migrations.FORMAT_VERSION
    upgrade: migrations.Upgrade | None = field(default=None, metadata=settings.NOT_A_SETTING)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Config":
        """Dotted settings may stand beside the options, or under `set` as a mapping or as `KEY=VALUE` texts."""
        given, upgrade = migrations.upgraded_config(flat_options(options))
        dotted = {name: value for name, value in given.items() if "." in name}
        for name in dotted:
            if name.startswith("grid."):
                raise InputError("a [grid] belongs to a study: run this file with `fedtd study`.")
            if name.partition(".")[0] not in SECTIONS:
                raise unknown_name("group of settings", name.partition(".")[0], SECTIONS)
        values = {name: _tidy(name, value) for name, value in given.items() if name not in dotted}
        return replace(settings.build(cls, values | {"set": dotted}), upgrade=upgrade)

    def build(self, cls: type[T], section: str, defaults: Mapping[str, Any] | None = None) -> T:
        """The dataclass with the settings `section.*`. Those not given come from the release that saved the config,
        then from `defaults`, such as a protocol's, and then from the class."""
        old = self.upgrade.values if self.upgrade else {}
        earlier = {name: old[key] for name in settings.names_of(cls) if (key := f"{section}.{name}") in old}
        return settings.build(cls, {**(defaults or {}), **earlier, **self.section(section)}, section)

    def upgrade_warnings(self, used: Mapping[str, Any]) -> list[str]:
        """What a run with the settings `used` must say, if an earlier release saved its config."""
        return self.upgrade.warnings(used) if self.upgrade else []

    def section(self, name: str) -> dict[str, Any]:
        """The settings `name.*`, without that prefix."""
        return {key.removeprefix(f"{name}."): value for key, value in self.set.items() if key.startswith(f"{name}.")}


def share_of(count: int, share: float) -> int:
    """The nearest whole number, and at least one unless the share is 0."""
    return max(math.floor(count * share + 0.5), int(share > 0))


def read_options(path: Path) -> dict[str, Any]:
    """The flat options in a TOML file. If it is a run's config.toml, the result beside it says how old it is."""
    options = flat_options(read_toml(path))
    if not options:
        raise InputError(f"{path} holds no options.")
    if path.name == "config.toml":
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return migrations.marked_by_result(options, json.loads(path.with_name("result.json").read_bytes()))
    return options


def flat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options and dotted settings side by side, in lower case with underscores. Those under `set` win."""
    plain = _unique(_flatten({name: value for name, value in options.items() if name.lower() != "set"}))
    assigned = (_as_mapping(value or {}) for name, value in options.items() if name.lower() == "set")
    return plain | _unique(pair for values in assigned for pair in _flatten(values))


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise InputError(f"{name} is given twice, as {values[name]!r} and as {value!r}.")
        values[name] = value
    return values


def _as_mapping(assignments: Any) -> Mapping[str, Any]:
    if isinstance(assignments, Mapping):
        return assignments
    texts = assignments if isinstance(assignments, list | tuple) else [assignments]
    for text in texts:
        if not isinstance(text, str) or "=" not in text:
            raise InputError(f"a setting is written KEY=VALUE, as in defense.tau=0.6, but got {text!r}.")
    return {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in texts)}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `defense.tau = 0.6` as a table inside a table."""
    for name, value in values.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        if isinstance(value, dict):
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


def _tidy(name: str, value: Any) -> Any:
    if isinstance(value, bool) and name not in ("keep_features", "secure_aggregation") and hasattr(Config, name):
        raise InputError(f"{name} is not a switch, but got {value}.")
    if isinstance(value, os.PathLike):
        # Path("./cora") is spelt "cora", which would name the published set.
        bare = name == "dataset" and not os.path.dirname(value) and not os.path.splitext(value)[1]
        return os.path.join(os.curdir, value) if bare else os.fspath(value)
    if not isinstance(value, str) or name in ("dataset", "data_root"):
        return value
    if name in ("threads", "memory_budget") and value.lower() == "auto":
        return None
    return value if ":" in value else value.strip().lower()
