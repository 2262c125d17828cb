"""Defaults that would differ between a study's cells, or between its seeds, and so spoil a comparison."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from fedtd_fast import settings
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import Needs
from fedtd_fast.evaluation.controls import NETWORK
from fedtd_fast.importers.federate import kind_of
from fedtd_fast.models import MODELS_BY_KIND, own
from fedtd_fast.studies.definition import Options
from fedtd_fast.tasks import TASKS

Methods = Mapping[str, Any]
OPTIMIZER, SPLIT_SEED, HOLD_OUT = "train.optimizer", "data.split_seed", "train.validation_share"
# The share of their training samples on which trials are scored, unless the study names one.
HELD_OUT = 0.1


class LevelField:
    """`planned` holds each cell's config and methods. `searched` is whether the study chooses settings by trials."""

    def __init__(self, planned: Sequence[tuple[Config, Methods]], *, searched: bool) -> None:
        self._searched = searched
        self._most_clients = max((config.clients for config, _ in planned), default=1)
        self._normed = any(_has_open_network(*cell) and _needs_norm(cell[1]) for cell in planned)

    def settings(self, config: Config, methods: Methods, *, trial: bool) -> Options:
        """Those that a cell takes from the study as a whole, unless it has its own."""
        shared: Options = {NETWORK: True} if self._normed and _has_open_network(config, methods) else {}
        kind = kind_of(config)
        if kind == "graph" and config.clients < self._most_clients:
            largest = dataclasses.replace(config, clients=self._most_clients)
            usual, common = (TASKS.load(kind).train_settings(at).optimizer for at in (config, largest))
            shared |= {OPTIMIZER: common} if common != usual else {}
        # Each seed would split the data anew, and one seed's validation nodes would be another's test nodes.
        if self._searched and "split_seed" in settings.names_of(methods["data"]):
            shared[SPLIT_SEED] = 0
        shared = {name: value for name, value in shared.items() if name not in config.set}
        if trial and not getattr(config.build(methods["train"], "train"), "validation_share", True):
            shared[HOLD_OUT] = HELD_OUT
        return shared


def _has_open_network(config: Config, methods: Methods) -> bool:
    """Whether the model is one of ours, with a place for a LayerNorm that the study leaves undecided."""
    kind = kind_of(config)
    default = getattr(TASKS.load(kind), "default_model", None)
    if NETWORK in config.set or own.is_own(config.model) or default is None:
        return False
    return "layer_norm" in settings.names_of(MODELS_BY_KIND[kind].load(config.model or default))


def _needs_norm(methods: Methods) -> bool:
    defenses = (cls for group, cls in methods.items() if group.startswith("defense"))
    return any(
        getattr(cls, "needs", Needs.NOTHING) & (Needs.LAYER_NORM | Needs.LAYER_NORM_BY_DEFAULT) for cls in defenses
    )
