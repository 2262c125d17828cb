"""Turns a run's options into a graph model and a trainer."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fedtd_fast import memory, seeds, settings
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs, GraphFederation
from fedtd_fast.defenses.base import Needs
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.errors import InputError
from fedtd_fast.models import MODELS_BY_KIND, own
from fedtd_fast.models.batched.graph_net import BatchedGraphNet
from fedtd_fast.models.batched.net import BatchedNet
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.link_nets import EMBEDDING
from fedtd_fast.models.norms import norm_parameters
from fedtd_fast.models.own_graph_net import Net, OwnGraphNet
from fedtd_fast.ops.objectives import terms_of
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer
from fedtd_fast.training.graphs.batching_trial import batched
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.graphs.stepped_trainer import SteppedTrainer
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.trainer import Trainer


def choose_module(
    config: Config, data: GraphFederation, defense: Chain, default: str, defaults: Mapping[str, Any]
) -> tuple[Net, str, dict[str, Any]]:
    """The initial model, its name and its settings."""
    features, given = data.clients.features.width, config.section("model")
    if own.is_own(config.model):
        model, classes = own.OwnModel(config.model), None if data.kind == "links" else data.classes
        with own.seeded(seeds.key(config.seed, "model")):
            module, values = model.build([features], classes or EMBEDDING, given)
            return OwnGraphNet(module.cpu(), features, classes, pools=data.kind == "whole-graph"), model.name, values
    name, needs_norm = config.model or default, Needs.LAYER_NORM in defense.needs
    normed = bool(defense.needs & (Needs.LAYER_NORM | Needs.LAYER_NORM_BY_DEFAULT))
    chosen = config.build(MODELS_BY_KIND[data.kind].load(name), "model", {**defaults, "layer_norm": normed})
    network = chosen.network(features, data.classes)
    if needs_norm and not any(layer.layer_norm for layer in network.stack):
        remedy = "A model of one layer has no place for it: see model.layers"
        raise InputError(
            "this defense tunes a LayerNorm, but the model has none. "
            f"{remedy if chosen.layer_norm else 'See model.layer_norm'}."
        )
    memory.require(8 * network.size, f"A model of {features:,} features and {network.size:,} weights, with one update,")
    net = GraphNet(network, seeds.torch_rng(config.seed, "model"))
    return net, name, settings.values_of(chosen, "model")


def vet(net: OwnGraphNet, defense: Chain, clients: ClientGraphs | None = None) -> Iterator[str]:
    """Refuses a module that the defense cannot train, and gives the notes that the result should carry."""
    net, (x, edges) = copy.deepcopy(net), net.trial_graph()
    net.require_no_memory(clients)
    if Needs.LAYER_NORM in defense.needs and not norm_parameters(net):
        if not any("bias" in name and value.requires_grad for name, value in net.named_parameters()):
            raise InputError("this defense tunes normalisation layers or biases, but the model has neither.")
        yield "The model has no normalisation layer for the defense to tune, so it tunes the biases instead."
    with own.seeded(0):
        if not torch.allclose(net(x, edges), net(x, edges), equal_nan=True):
            yield "The model's predictions are random, so the seed does not fix them. Does its dropout ignore eval()?"
        if any(term.needs_slopes for term in terms_of(defense.objective())):
            with own.blamed("this defense's loss needs the model's second derivatives in x, which fail"):
                scores = net.train()(x.requires_grad_(), edges).logsumexp(1)
                (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
                (slopes.square().sum() + scores.sum()).backward()


def choose_trainer(
    config: Config, module: Net, layout: Layout, clients: ClientGraphs, defense: Chain, hooks: Sequence[str]
) -> tuple[Trainer, str]:
    """The fastest trainer that can do the job, or the one asked for, and the reason for it."""
    objective = defense.objective()
    if config.engine == "torch":
        return TorchTrainer(copy.deepcopy(module), layout), "as asked"
    net: BatchedNet | None = None
    if callable(objective):
        owner = next(stage for stage in defense.stages if callable(stage.objective()))
        reason = f"no fused kernel for {type(owner).__name__}.objective, which takes one client at a time"
    elif not isinstance(module, GraphNet):
        reason = "no fused kernel for this model"
        if config.engine != "native":
            found = batched(module, layout, clients, objective)
            net, reason = (None, found) if isinstance(found, str) else (found, reason)
    elif hooks or config.engine == "batched":
        net = BatchedGraphNet(module.network)
        reason = f"no fused kernel for {' or '.join(hooks)}" if hooks else "as asked"
    else:
        return NativeTrainer(module.network), "fused kernels"
    if config.engine == "native" or (config.engine == "batched" and net is None):
        raise InputError(f"the {config.engine} engine cannot train this job: {reason}. Use engine=auto or torch.")
    if net is None:
        return TorchTrainer(copy.deepcopy(module), layout), reason
    if hooks and isinstance(module, GraphNet):
        return SteppedTrainer(module.network, layout), reason
    predictor = NativeTrainer(module.network) if isinstance(module, GraphNet) else None
    return BatchedTrainer(net, layout, predictor), reason
