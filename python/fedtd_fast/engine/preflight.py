"""Checks of a config that need no data, so that a mistake is reported before any slow work."""

import contextlib
import dataclasses
import os
import pkgutil
from collections.abc import Sequence
from typing import Any

from fedtd_fast.attacks import ATTACKS, ATTACKS_BY_KIND, DEFAULT_ATTACKS
from fedtd_fast.config import Config
from fedtd_fast.data import PARTITIONS
from fedtd_fast.data.classes import class_number
from fedtd_fast.defenses import DEFAULT_DEFENSES, DEFENSES
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.models import GRAPH_MODELS, MODELS_BY_KIND, SAMPLE_MODELS

METHOD_OPTIONS = ("dataset", "partition", "model", "attack", "defense")
TRAINING = {
    "graph": "fedtd_fast.tasks.graphs.choices:TrainSettings",
    "whole-graph": "fedtd_fast.tasks.graphs.choices:WholeGraphTraining",
    **dict.fromkeys(("image", "table"), "fedtd_fast.training.samples.trainer:TrainSettings"),
}


def check_names(config: Config) -> None:
    """Answers before torch is imported. A name with a colon is the user's own code, and is checked by loading it."""
    for option, registries in (
        ("partition", [PARTITIONS]),
        ("model", [GRAPH_MODELS, SAMPLE_MODELS]),
        ("attack", [ATTACKS]),
        ("defense", [DEFENSES]),
    ):
        name = getattr(config, option)
        if isinstance(name, str) and ":" not in name and not any(name in registry for registry in registries):
            raise unknown_name(option, name, [known for registry in registries for known in registry.names()])


def with_methods_named(config: Config) -> Config:
    """With the attack and the defense that the kind of data implies, where none is given."""
    from fedtd_fast.importers.federate import reader_of

    kind = reader_of(config.dataset).kind
    return dataclasses.replace(
        config, attack=config.attack or DEFAULT_ATTACKS[kind], defense=config.defense or DEFAULT_DEFENSES[kind]
    )


def load_methods(dataset: str, partition: str, model: Any, attack: Any, defense: Any) -> dict[str, type]:
    """The dataclasses whose fields are the settings, by group. Anything else is left for the run to judge."""
    from fedtd_fast.importers.federate import reader_of
    from fedtd_fast.models.own import OwnModel, is_own

    reader = reader_of(dataset)
    models = MODELS_BY_KIND[reader.kind]
    built_in = models.load(model) if isinstance(model, str) and model in models else None
    methods = {
        "data": reader,
        "partition": PARTITIONS.load(partition),
        "model": OwnModel(model).settings_class if isinstance(model, str) and is_own(model) else built_in,
        "train": pkgutil.resolve_name(TRAINING[reader.kind]),
        "attack": ATTACKS_BY_KIND[reader.kind].load(attack) if isinstance(attack, str) else attack,
        "defense": DEFENSES.load(defense) if isinstance(defense, str) else defense,
    }
    return {group: cls for group, cls in methods.items() if isinstance(cls, type) and dataclasses.is_dataclass(cls)}


def check_settings(config: Config) -> None:
    """Finds a misspelt or impossible setting before the data are downloaded, read or partitioned."""
    if isinstance(config.dataset, str | os.PathLike):
        named = with_methods_named(config)
        for group, cls in load_methods(*(getattr(named, option) for option in METHOD_OPTIONS)).items():
            build_method(config, cls, group)


def build_method(config: Config, cls: type, group: str, class_names: Sequence[str] | None = None) -> Any:
    """The method with its settings. `attack.target` may name a class, which only the data can confirm."""
    if group != "attack" or (target := config.set.get("attack.target")) is None:
        return config.build(cls, group)
    if class_names is not None:
        return _aimed(config, class_number(target, class_names)).build(cls, group)
    with contextlib.suppress(InputError):
        return config.build(cls, group)
    return _aimed(config, 0).build(cls, group)


def _aimed(config: Config, target: int) -> Config:
    return dataclasses.replace(config, set=config.set | {"attack.target": target})
