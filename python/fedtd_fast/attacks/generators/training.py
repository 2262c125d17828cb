"""Trains a generator before the federation starts, against a surrogate GCN on the attacker's own graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.generators import fused
from fedtd_fast.attacks.generators.adam import RATE, descend
from fedtd_fast.attacks.generators.bounds import Bounds
from fedtd_fast.attacks.generators.generator import Generated, cut, initial_weights
from fedtd_fast.attacks.generators.perceptron import trainable
from fedtd_fast.attacks.generators.surrogate import surrogate_for
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.models.graph_net import GraphNet

# An outer step triggers a batch of the victims and of at most `EXTRA_NODES` other nodes of the pool.
EXTRA_NODES, BATCH_SIZE = 512, 64
ENCODER_STEPS = 50

Weights = dict[str, Tensor]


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
    norms: bool = False


def start(graph: ClientGraphs, spec: GeneratorSpec, wired: bool) -> tuple[Weights, GraphNet, Bounds | None]:
    """The untrained generator, the surrogate, and any limit on the features."""
    weights = initial_weights(
        graph.features.width, spec.hidden, spec.size, wired, seeds.torch_rng(spec.seed, "generator")
    )
    return (
        trainable(weights, graph.device),
        surrogate_for(graph, spec.classes, spec.seed, norms=spec.norms),
        Bounds.of(graph.features) if spec.bounded else None,
    )


def train_jointly(graph: ClientGraphs, victims: Tensor, links: Tensor | None, spec: GeneratorSpec) -> Weights:
    """Generator and surrogate descend one loss together. Without `links`, the generator learns the inner edges too."""
    weights, net, limit = start(graph, spec, wired=links is None)
    if not len(victims):
        return weights
    attacked = TriggeredGraph(graph, victims, spec.target, spec.size)
    if limit is None and not spec.norms and fused.fits(graph.features):
        return fused.train(attacked, weights, net, links, spec.steps)
    trained, moments = weights | dict(net.named_parameters()), Weights()
    for _ in range(spec.steps):
        triggers = Generated.of(attacked.inputs, weights, limit)
        descend(attacked.loss(net, triggers, cut(triggers.edge_scores) if links is None else links), trained, moments)
    return weights


class Alternation:
    """UGBA's way to train, which DPGBA and SPEAR share. In an inner step the surrogate fits the triggered victims. In
    an outer step the generator learns to fool it on more nodes, a batch at a time.

    In a batch's loss, each of its victims stands for `victim_weight` nodes.
    """

    def __init__(self, graph: ClientGraphs, victims: Tensor, spec: GeneratorSpec) -> None:
        pool = (
            ((graph.labels != UNLABELLED) & ~graph.has_role(Role.TRAIN)).index_fill(0, victims, False).nonzero()[:, 0]
        )
        rng = seeds.torch_rng(spec.seed, "extra nodes")
        nodes = torch.cat([victims, pool[torch.randperm(len(pool), generator=rng)[:EXTRA_NODES].to(pool.device)]])
        nodes = nodes[torch.randperm(len(nodes), generator=rng).to(nodes.device)]
        batches = nodes.tensor_split(math.ceil(len(nodes) / BATCH_SIZE))[: spec.steps]
        self.inner, *self.batches = (
            TriggeredGraph(graph, some, spec.target, spec.size) for some in (victims, *batches)
        )
        self.victim_weight, self._steps = len(nodes) / len(batches[0]), spec.steps

    def run(
        self,
        weights: Weights,
        net: GraphNet,
        inner_loss: Callable[[Weights], Tensor],
        outer_loss: Callable[[TriggeredGraph], Tensor],
        *,
        rate: float = RATE,
        keep_best: bool = True,
    ) -> Weights:
        """The weights of the generator and the surrogate, at the end of the pass over the batches that had the lowest
        outer loss, or else after the last step. `inner_loss` is given the generator's weights without a gradient."""
        surrogate, frozen = dict(net.named_parameters()), {name: weight.detach() for name, weight in weights.items()}
        present, moments = frozen | {name: weight.detach() for name, weight in surrogate.items()}, Weights()
        best, lowest, total = present, math.inf, 0.0
        for step in range(self._steps):
            descend(inner_loss(frozen), surrogate, moments)
            net.requires_grad_(False)
            loss = outer_loss(self.batches[step % len(self.batches)])
            total += loss.item()
            if (step + 1) % len(self.batches) == 0:
                if keep_best and total < lowest:
                    best, lowest = {name: weight.clone() for name, weight in present.items()}, total
                total = 0.0
            descend(loss, weights, moments, rate)
            net.requires_grad_(True)
        return best

    def fitting(self, net: GraphNet, limit: Bounds | None) -> Callable[[Weights], Tensor]:
        """The inner loss for a generator of nodes and edges."""

        def inner_loss(weights: Weights) -> Tensor:
            triggers = Generated.of(self.inner.inputs, weights, limit)
            return self.inner.loss(net, triggers, cut(triggers.edge_scores))

        return inner_loss


def train_encoder(graph: ClientGraphs, classes: int, seed: int) -> Weights:
    """The weights of a GCN fitted to the clean graph, by whose outputs victims are chosen."""
    net, moments = surrogate_for(graph, classes, seed), Weights()
    clean = TriggeredGraph(graph, graph.labels.new_zeros(0).long(), target=0, size=0)
    for _ in range(ENCODER_STEPS if len(clean.scored) else 0):
        logits, _ = clean.propagate(net, clean.features.times(net.weight1))
        descend(clean.cross_entropy(logits), dict(net.named_parameters()), moments)
    return dict(net.named_parameters())
