"""The entry for a name: what it is, its paper, its needs, its settings and where ours departs."""

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedtd_fast.about import words
from fedtd_fast.about.fields import Setting, settings_of
from fedtd_fast.attacks import ATTACKS_BY_KIND
from fedtd_fast.config import Config, Kind
from fedtd_fast.data import PARTITIONS
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.engine import catalog
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.importers import DATASETS, FORMATS
from fedtd_fast.models import MODELS_BY_KIND
from fedtd_fast.registry import Registry
from fedtd_fast.studies import preset_names
from fedtd_fast.tasks import TASKS

TRAIN = "train"
KINDS: dict[Kind, str] = {
    "graph": "nodes",
    "whole-graph": "whole graphs",
    "image": "images",
    "table": "tables",
    "links": "links",
}
NEEDS = {
    "REPORTS": "clients' reports",
    "HIDDEN_UNITS": "clients' hidden units",
    "RECEIVED_OUTPUTS": "clients' view of the global model",
    "HISTORY": "history",
    "ATTACKER_COUNT": "the number of attackers",
    "ROOT_DATA": "root data",
    "VALIDATORS": "validators",
    "NOISE_INPUTS": "random inputs",
    "LAYER_NORM": "a LayerNorm",
    "LAYER_NORM_BY_DEFAULT": "a LayerNorm, by default",
    "TRUE_ATTACKERS": "who attacks",
}


@dataclass(frozen=True)
class Listing:
    """`group` is the prefix of the settings, and `kinds` the kinds of data that this entry is for."""

    name: str
    group: str
    kinds: list[Kind]
    summary: str
    paper: str
    needs: list[str]
    settings: list[Setting]
    departures: list[str]
    notes: list[str]
    built_in: bool
    secure_aggregation: str = ""


def entries(name: str) -> list[Listing]:
    """More than one where the name stands for another class on another kind of data, as `gta` does."""
    name = name if ":" in name else name.strip().lower()
    kinds: dict[tuple[str, type], list[Kind]] = {}
    for group, cls, kind in _of_own_class(name) if ":" in name else _classes(name):
        kinds.setdefault((group, cls), []).append(kind)
    if not kinds:
        known = [name for names in _names().values() for name in names]
        raise unknown_name("name", name, [*known, *preset_names(), TRAIN])
    return [_entry(name, group, cls, own) for (group, cls), own in kinds.items()]


# Looking for other packages' entry points is slow.
_names = functools.cache(catalog.names)


def _classes(name: str) -> Iterator[tuple[str, type, Kind]]:
    for kind in KINDS:
        if name == TRAIN:
            yield TRAIN, TASKS.load(kind).settings_class, kind
        for group, names, registry in (
            ("data", DATASETS.names(), DATASETS),
            ("data", FORMATS.names(), FORMATS),
            ("partition", PARTITIONS.names(), PARTITIONS),
            ("model", MODELS_BY_KIND[kind].names(), MODELS_BY_KIND[kind]),
            ("attack", _names()["attacks"], ATTACKS_BY_KIND[kind]),
            ("defense", _names()["defenses"], DEFENSES),
        ):
            if name in names and kind in _kinds(cls := registry.load(name)):
                yield group, cls, kind


def _of_own_class(name: str) -> list[tuple[str, type, Kind]]:
    from fedtd_fast.attacks.base import Attack
    from fedtd_fast.defenses.base import Defense

    cls = Registry("class", __name__, {}, extensible=True).load(name)
    if not (isinstance(cls, type) and issubclass(cls, Attack | Defense)):
        raise InputError(f"{name} is neither an attack nor a defense.")
    return [("attack" if issubclass(cls, Attack) else "defense", cls, kind) for kind in _kinds(cls)]


def _kinds(cls: Any) -> tuple[Kind, ...]:
    from fedtd_fast.data.partitions.base import Partition
    from fedtd_fast.data.sources import GraphSource

    kinds = (cls.kind,) if hasattr(cls, "kind") else getattr(cls, "kinds", tuple(KINDS))
    # Whatever reads or deals a graph serves links too.
    return (*kinds, "links") if "graph" in kinds and issubclass(cls, GraphSource | Partition) else kinds


def _entry(name: str, group: str, cls: Any, kinds: list[Kind]) -> Listing:
    own = words.own(cls)
    needs = [NEEDS[flag.name] for flag in (cls.needs if group == "defense" else ())]
    return Listing(
        name,
        group,
        kinds,
        own.get("summary") or _docstring(cls),
        own.get("paper", ""),
        needs + ([own["needs"]] if "needs" in own else []),
        settings_of(cls, group, *_protocols(group, cls, kinds[0])),
        words.gathered(cls, "departures"),
        words.gathered(cls, "notes"),
        cls.__module__.startswith("fedtd_fast."),
        _under_secure_aggregation(cls) if group == "defense" else "",
    )


def _under_secure_aggregation(cls: Any) -> str:
    """With its default settings."""
    why = cls().under_secure_aggregation()
    return f"No, since {why}." if why else "Yes."


def _docstring(cls: type) -> str:
    """A dataclass without one is given its signature, which is no summary."""
    text = inspect.cleandoc(vars(cls).get("__doc__") or "")
    return "" if text.startswith(f"{cls.__name__}(") else " ".join(text.split())


def _protocols(group: str, cls: Any, kind: Kind) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the default protocol and the papers' put in place of the class's defaults."""
    if group == "data":
        return {}, cls.paper
    usual, paper = (TASKS.load(kind).defaults(config, group) for config in (Config(), Config(protocol="paper")))
    return usual, paper
