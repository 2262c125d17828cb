"""Turns a run's options into a graph model, a schedule and a trainer."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from fedtd_fast import seeds, settings
from fedtd_fast.config import Config, Kind
from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.defenses.base import Defense, Needs, Objective
from fedtd_fast.errors import InputError
from fedtd_fast.models import MODELS_BY_KIND, own
from fedtd_fast.models.batched.graph_net import BatchedGraphNet
from fedtd_fast.models.batched.net import BatchedNet
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.norms import calibrated_parameters, norm_parameters
from fedtd_fast.models.own_graph_net import Net, OwnGraphNet
from fedtd_fast.ops.energy_reference import energy, score_loss
from fedtd_fast.ops.objectives import ClassWeights, LabelPrior, terms_of
from fedtd_fast.ops.schedule import Optimizer, Schedule
from fedtd_fast.settings import Count, NonNegative, Positive, ShareBelowOne
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer
from fedtd_fast.training.graphs.batching_trial import batched
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.server_optimizer import ServerOptimizer
from fedtd_fast.training.step import AddsLoss, LocalLoss
from fedtd_fast.training.trainer import Trainer

DEFAULT_MODELS = {"graph": "gcn", "whole-graph": "gin"}
PAPER_PROTOCOLS: dict[str, dict[str, Any]] = {
    "graph": {"optimizer": "adam", "upload": "best"},
    "whole-graph": {"optimizer": "adam-kept", "learning_rate": 7e-4, "weight_decay": 0, "batch_size": 128},
}
# Kept moments take twice the model for each client, and make its updates dense.
MOST_CLIENTS_KEEPING_MOMENTS = 100


@dataclass
class TrainSettings(ServerOptimizer):
    """AdamW is the default because under Adam's L2 decay the many clients that lack a feature erase its weights."""

    optimizer: Optimizer = "adamw"
    """`adamw`, `adam` and `sgd` restart in every round. Under `adamw-kept` and `adam-kept` a client keeps its moments,
    twice the model's size. Past 100 clients the default is `adamw`."""
    learning_rate: Positive = 0.01
    """The clients' step size."""
    weight_decay: NonNegative = 5e-4
    """Decoupled under AdamW, and otherwise L2."""
    upload: Literal["last", "best"] = "last"
    """The `last` step, or the earliest with the `best` validation accuracy. With no validation data, the last."""
    momentum: ShareBelowOne = 0.9
    """For `sgd`."""
    label_prior: bool = False
    """Adds the logarithm of a client's class counts to its logits in training, so that the model need not learn its
    skew."""
    class_weights: Literal["none", "balanced"] = "none"
    """With `balanced`, each class that a client has weighs the same in its loss."""

    def objective(self, defense: Defense) -> Objective | None:
        """The defense's, with the terms that these settings ask for and it lacks."""
        own = defense.objective()
        asked = [LabelPrior()] * self.label_prior + [ClassWeights()] * (self.class_weights == "balanced")
        if asked and callable(own):
            raise InputError(
                "train.label_prior and train.class_weights change cross-entropy, "
                f"but the objective of {type(defense).__name__} replaces it. See local_loss."
            )
        return (*terms_of(own), *(term for term in asked if term not in terms_of(own))) if asked else own


@dataclass
class WholeGraphTraining(TrainSettings):
    learning_rate: Positive = 0.005
    batch_size: Count = 32
    """Graphs in a step."""


def choose_schedule(config: Config, kind: Kind = "graph") -> tuple[Schedule, TrainSettings]:
    chosen = config.build(TrainSettings if kind == "graph" else WholeGraphTraining, "train", _defaults(config, kind))
    local = {field.name: getattr(chosen, field.name) for field in fields(Schedule) if hasattr(chosen, field.name)}
    return Schedule(config.local_epochs, **local), chosen


def _defaults(config: Config, kind: Kind) -> dict[str, Any]:
    if config.protocol == "paper":
        return PAPER_PROTOCOLS[kind]
    # A fresh Adam steps by the sign of the gradient, so under skew the clients' mean becomes a vote.
    keeps = kind == "graph" and config.clients <= MOST_CLIENTS_KEEPING_MOMENTS
    return {"optimizer": "adamw-kept"} if keeps else {}


def choose_module(config: Config, data: GraphFederation, defense: Defense) -> tuple[Net, str, dict[str, Any]]:
    """The initial model, its name and its settings."""
    features, given = data.clients.features.width, config.section("model")
    if own.is_own(config.model):
        model = own.OwnModel(config.model)
        with own.seeded(seeds.key(config.seed, "model")):
            module, values = model.build([features], data.classes, given)
            return (
                OwnGraphNet(module.cpu(), features, data.classes, pools=data.kind == "whole-graph"),
                model.name,
                values,
            )
    name, needs_norm = config.model or DEFAULT_MODELS[data.kind], Needs.LAYER_NORM in defense.needs
    chosen = config.build(MODELS_BY_KIND[data.kind].load(name), "model", {"layer_norm": needs_norm})
    network = chosen.network(features, data.classes)
    if needs_norm and not any(layer.layer_norm for layer in network.stack):
        remedy = "A model of one layer has no place for it: see model.layers"
        raise InputError(
            "this defense tunes a LayerNorm, but the model has none. "
            f"{remedy if chosen.layer_norm else 'See model.layer_norm'}."
        )
    net = GraphNet(network, seeds.torch_rng(config.seed, "model"))
    return net, name, settings.values_of(chosen, "model")


def vet(net: OwnGraphNet, defense: Defense) -> Iterator[str]:
    """Refuses a module that the defense cannot train, and gives the notes that the result should carry."""
    net, (x, edges) = copy.deepcopy(net), net.trial_graph()
    net.require_no_memory()
    if Needs.LAYER_NORM in defense.needs and not norm_parameters(net):
        if not calibrated_parameters(net):
            raise InputError("this defense tunes normalisation layers or biases, but the model has neither.")
        yield "The model has no normalisation layer for the defense to tune, so it tunes the biases instead."
    with own.seeded(0):
        if not torch.allclose(net(x, edges), net(x, edges), equal_nan=True):
            yield "The model's predictions are random, so the seed does not fix them. Does its dropout ignore eval()?"
        if any(term.needs_slopes for term in terms_of(defense.objective())):
            with own.blamed("this defense's loss needs the model's second derivatives in x, which fail"):
                x.requires_grad_()
                score_loss(energy(net.train()(x, edges)), x).backward()


def choose_trainer(
    config: Config, module: Net, layout: Layout, defense: Defense, attack: AddsLoss | None = None
) -> tuple[Trainer, str]:
    """The fastest trainer that can do the job, or the one asked for, and the reason for it."""
    objective, losses = defense.objective(), [loss for method in (defense, attack) if (loss := LocalLoss.of(method))]
    if config.engine == "torch":
        return TorchTrainer(copy.deepcopy(module), layout), "as asked"
    net: BatchedNet | None = None
    if callable(objective):
        reason = f"no fused kernel for {type(defense).__name__}.objective, which takes one client at a time"
    elif not isinstance(module, GraphNet):
        reason = "no fused kernel for this model"
        if config.engine != "native":
            found = batched(module, layout, None, objective)
            net, reason = (None, found) if isinstance(found, str) else (found, reason)
    elif losses or config.engine == "batched":
        net = BatchedGraphNet(module.network)
        reason = f"no fused kernel for {' or '.join(loss.name for loss in losses)}" if losses else "as asked"
    else:
        return NativeTrainer(module.network), "fused kernels"
    if config.engine == "native" or (config.engine == "batched" and net is None):
        raise InputError(f"the {config.engine} engine cannot train this job: {reason}. Use engine=auto or torch.")
    if net is None:
        return TorchTrainer(copy.deepcopy(module), layout), reason
    predictor = NativeTrainer(module.network) if isinstance(module, GraphNet) else None
    return BatchedTrainer(net, layout, predictor), reason
