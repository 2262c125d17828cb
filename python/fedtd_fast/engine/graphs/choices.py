"""Turns a run's options into a graph model, a schedule and a trainer."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from fedtd_fast import seeds, settings
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.defenses.base import Defense, Needs
from fedtd_fast.engine.graphs.native_trainer import NativeTrainer
from fedtd_fast.engine.graphs.torch_trainer import TorchTrainer, norm_parameters
from fedtd_fast.engine.graphs.trainer import Trainer
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.models import GRAPH_MODELS
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.objectives import Schedule
from fedtd_fast.settings import NonNegative, Positive

DEFAULT_MODEL = "gcn"
PAPER_PROTOCOL = {"optimizer": "adam", "upload": "best"}


@dataclass
class TrainSettings:
    """AdamW is the default because under Adam's L2 decay the many clients that lack a feature erase its weights."""

    optimizer: Literal["adamw", "adam"] = "adamw"
    learning_rate: Positive = 0.01
    weight_decay: NonNegative = 5e-4
    upload: Literal["last", "best"] = "last"


def choose_schedule(config: Config) -> tuple[Schedule, dict[str, Any]]:
    defaults = PAPER_PROTOCOL if config.protocol == "paper" else {}
    chosen = settings.build(TrainSettings, defaults | config.section("train"), "train")
    return Schedule(config.local_epochs, **settings.values_of(chosen)), settings.values_of(chosen, "train")


def choose_module(config: Config, data: GraphFederation, defense: Defense) -> tuple[nn.Module, str, dict[str, Any]]:
    """The initial model, its name and its settings."""
    needs_norm, given = Needs.LAYER_NORM in defense.needs, config.section("model")
    if isinstance(config.model, nn.Module):
        if given:
            raise unknown_name("setting for your own module", f"model.{next(iter(given))}", [])
        module, name, values = copy.deepcopy(config.model), f"<{type(config.model).__name__}>", {}
    else:
        name = config.model or DEFAULT_MODEL
        if not isinstance(name, str):
            raise InputError(f"model must be a name or a torch.nn.Module, but got {name!r}.")
        chosen = settings.build(GRAPH_MODELS.load(name), {"layer_norm": needs_norm} | given, "model")
        network = chosen.network(data.clients.features.width, data.classes)
        module, values = GraphNet(network, seeds.torch_rng(config.seed, "model")), settings.values_of(chosen, "model")
    if needs_norm and not norm_parameters(module):
        raise InputError("this defense tunes a LayerNorm, but the model has none. See model.layer_norm.")
    return module, name, values


def choose_trainer(config: Config, module: nn.Module, layout: Layout, defense: Defense) -> tuple[Trainer, str]:
    """The trainer, and the reason for it."""
    if config.engine == "torch":
        reason = "as asked"
    elif not isinstance(module, GraphNet):
        reason = "no fused kernel for this model"
    elif callable(defense.objective()):
        reason = "no fused kernel for this defense's loss"
    else:
        return NativeTrainer(module.network), "fused kernels"
    if config.engine == "native":
        raise InputError(f"the native engine cannot train this job: {reason}. Use engine=auto or torch.")
    return TorchTrainer(copy.deepcopy(module), layout), reason
