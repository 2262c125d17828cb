"""Trains a generator before the federation starts, against a throwaway GCN on the attacker's own graph."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedtd_fast import seeds
from fedtd_fast.attacks.generators import fused
from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.generators.bounds import Bounds
from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.generator import Generated, cut, initial_weights
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.models.graph_net import Gcn, GraphNet

UGBA_EXTRA_NODES = 512
ENCODER_STEPS = 200


@dataclass(frozen=True)
class GeneratorSpec:
    """With the graph, the victims and their shapes, all that a trained generator depends on."""

    classes: int
    target: int
    size: int
    hidden: int
    bounded: bool
    steps: int
    seed: int


def train_jointly(graph: ClientGraphs, victims: Tensor, links: Tensor | None, spec: GeneratorSpec) -> dict[str, Tensor]:
    """Generator and GCN descend one loss together. Without `links`, the generator learns the inner edges too."""
    weights, net, limit = _start(graph, spec, wired=links is None)
    if not len(victims):
        return weights
    attacked = TriggeredGraph(graph, victims[:, None], spec.target, spec.size)
    if limit is None and fused.fits(graph.features):
        return fused.train(attacked, weights, net, links, spec.steps)
    trained, moments = weights | dict(net.named_parameters()), dict[str, Tensor]()
    for _ in range(spec.steps):
        triggers = Generated.of(attacked.inputs, weights, limit)
        descend(attacked.loss(net, triggers, cut(triggers.edge_scores) if links is None else links), trained, moments)
    return weights


def train_unnoticeably(
    graph: ClientGraphs, victims: Tensor, spec: GeneratorSpec, similarity: float, similarity_weight: float
) -> dict[str, Tensor]:
    """UGBA: the GCN fits the victims, and the generator then fools it on more nodes with edges that look natural."""
    weights, net, limit = _start(graph, spec, wired=True)
    if not len(victims):
        return weights
    pool = ((graph.labels != UNLABELLED) & ~graph.has_role(Role.TRAIN)).index_fill(0, victims, False).nonzero()[:, 0]
    picks = torch.randperm(len(pool), generator=seeds.torch_rng(spec.seed, "extra nodes"))[:UGBA_EXTRA_NODES]
    inner, outer = (
        TriggeredGraph(graph, triggered[:, None], spec.target, spec.size)
        for triggered in (victims, torch.cat([victims, pool[picks.to(pool.device)]]))
    )
    frozen = {name: weight.detach() for name, weight in weights.items()}
    best, lowest, moments = {name: weight.clone() for name, weight in frozen.items()}, math.inf, dict[str, Tensor]()
    for _ in range(spec.steps):
        triggers = Generated.of(inner.inputs, frozen, limit)
        descend(inner.loss(net, triggers, cut(triggers.edge_scores)), dict(net.named_parameters()), moments)

        triggers = Generated.of(outer.inputs, weights, limit)
        links = cut(triggers.edge_scores)
        oddness = dissimilarity(triggers.cosines(outer.inputs), links, similarity)
        loss = outer.loss(net, triggers, links) + similarity_weight * oddness
        if loss.item() < lowest:
            lowest = loss.item()
            for name, weight in frozen.items():
                best[name].copy_(weight)
        descend(loss, weights, moments)
    return best


def dissimilarity(cosines: Tensor, links: Tensor, similarity: float) -> Tensor:
    """The mean of max(0, similarity − cosine) over the attaching edges and the inner edges that exist."""
    live = nn.functional.pad(links.detach(), (1, 0), value=1)
    return ((similarity - cosines).relu() * live).sum() / live.sum()


def train_encoder(graph: ClientGraphs, classes: int, seed: int) -> dict[str, Tensor]:
    """The weights of a GCN fitted to the clean graph, whose hidden units UGBA clusters."""
    net = throwaway_gcn(graph, classes, seed)
    features, edges = ConstantFeatures(graph.features), graph.graph.edge_index()
    scored, moments = graph.has_role(Role.TRAIN).nonzero().flatten(), dict[str, Tensor]()
    for _ in range(ENCODER_STEPS if len(scored) else 0):
        logits = net.classify(net.embed(features.times(net.weight1), edges), edges)
        loss = nn.functional.cross_entropy(logits[scored], graph.labels[scored].long())
        descend(loss, dict(net.named_parameters()), moments)
    return dict(net.named_parameters())


def throwaway_gcn(graph: ClientGraphs, classes: int, seed: int) -> GraphNet:
    network = Gcn(hidden=32, dropout=0).network(graph.features.width, classes)
    return GraphNet(network, seeds.torch_rng(seed, "throwaway")).to(graph.device)


def _start(graph: ClientGraphs, spec: GeneratorSpec, wired: bool) -> tuple[dict[str, Tensor], GraphNet, Bounds | None]:
    rng = seeds.torch_rng(spec.seed, "generator")
    weights = initial_weights(graph.features.width, spec.hidden, spec.size, wired, rng)
    return (
        {name: weight.to(graph.device).requires_grad_() for name, weight in weights.items()},
        throwaway_gcn(graph, spec.classes, spec.seed),
        Bounds.of(graph.features) if spec.bounded else None,
    )
