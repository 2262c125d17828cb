"""Checks of a config that need no data, so that a mistake is reported before any slow work."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from fedtd_fast.attacks import ATTACKS, ATTACKS_BY_KIND, DEFAULT_ATTACKS
from fedtd_fast.config import Config
from fedtd_fast.data import PARTITIONS
from fedtd_fast.defenses import DEFAULT_DEFENSES, DEFENSES, stages
from fedtd_fast.errors import unknown_name
from fedtd_fast.models import GRAPH_MODELS, MODELS_BY_KIND, SAMPLE_MODELS
from fedtd_fast.tasks import TASKS

METHOD_OPTIONS = ("dataset", "partition", "model", "attack", "defense", "task")


def checked_config(options: Mapping[str, Any]) -> Config:
    """The config of a run with these options, with those that its dataset implies."""
    config = Config.from_options(options)
    check_names(config)
    # Only now, since a misspelt name should not wait for torch.
    from fedtd_fast.importers.federate import implied_options

    check_settings(config)
    return Config.from_options({**options, **implied_options(options)})


def check_names(config: Config) -> None:
    """Answers before torch is imported. A name with a colon is the user's own code, and is checked by loading it."""
    for option, name, registries in (
        ("partition", config.partition, [PARTITIONS]),
        ("model", config.model, [GRAPH_MODELS, SAMPLE_MODELS]),
        ("attack", config.attack, [ATTACKS]),
        *(("defense", stage, [DEFENSES]) for stage in stages.split(config.defense)),
    ):
        if isinstance(name, str) and ":" not in name and not any(name in registry for registry in registries):
            raise unknown_name(option, name, [known for registry in registries for known in registry.names()])


def with_methods_named(config: Config) -> Config:
    """With the attack and the defense that the kind of data implies, where none is given."""
    from fedtd_fast.importers.federate import kind_of

    kind = kind_of(config)
    return dataclasses.replace(
        config, attack=config.attack or DEFAULT_ATTACKS[kind], defense=config.defense or DEFAULT_DEFENSES[kind]
    )


def load_methods(
    dataset: Any, partition: str, model: Any, attack: Any, defense: Any, task: Any = Config.task
) -> dict[str, type]:
    """The dataclasses whose fields are the settings, by their prefix. Anything else is left for the run to judge."""
    from fedtd_fast.engine.methods import name_of
    from fedtd_fast.importers.federate import kind_of, reader_of
    from fedtd_fast.models.own import OwnModel, is_own

    reader, kind = reader_of(dataset), kind_of(Config(dataset, task=task))
    models, chain = MODELS_BY_KIND[kind], stages.split(defense)
    built_in = models.load(model) if isinstance(model, str) and model in models else None
    methods = {
        "data": reader,
        "partition": PARTITIONS.load(partition),
        "model": OwnModel(model).settings_class if isinstance(model, str) and is_own(model) else built_in,
        "train": TASKS.load(kind).settings_class,
        "attack": ATTACKS_BY_KIND[kind].load(attack) if isinstance(attack, str) else attack,
    }
    for key, stage in zip(stages.keys([name_of(stage, DEFENSES) for stage in chain]), chain, strict=True):
        prefix = f"defense.{key}" if len(chain) > 1 else "defense"
        methods[prefix] = DEFENSES.load(stage) if isinstance(stage, str) else stage
    found = {group: own for group, own in methods.items() if dataclasses.is_dataclass(own)}
    return {group: own if isinstance(own, type) else type(own) for group, own in found.items()}


def check_settings(config: Config) -> None:
    """Finds a misspelt or impossible setting, or a chain that cannot work, before the data are downloaded or read."""
    from fedtd_fast.engine.methods import build_attack, build_defense
    from fedtd_fast.importers.federate import kind_of, source_of

    if isinstance(config.dataset, str | os.PathLike):
        kind = kind_of(config)
        for group, cls in load_methods(config.dataset, config.partition, config.model, None, None, config.task).items():
            source_of(config) if group == "data" else config.build(cls, group)
        build_attack(config, kind)
        build_defense(config, kind)
