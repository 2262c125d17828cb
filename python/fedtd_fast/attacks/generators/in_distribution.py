"""Trains DPGBA's generator, whose trigger rows are drawn towards typical real ones."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.generators.generator import Generated, cut
from fedtd_fast.attacks.generators.perceptron import perceptron, perceptron_weights, trainable
from fedtd_fast.attacks.generators.training import Alternation, GeneratorSpec, Weights, start
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.data.client_graphs import ClientGraphs

# The autoencoder has at most this width, and takes so many steps, on batches of so many of at most so many rows.
MAX_WIDTH, AUTOENCODER_STEPS, AUTOENCODER_BATCH, MAX_ROWS = 96, 100, 128, 2048
AUTOENCODER_RATE, DISCRIMINATOR_RATE = 0.001, 0.001
# The generator learns at this share of a typical weight.
RELATIVE_RATE = 0.05
DISCRIMINATOR_WIDTH = 32
# Triggered nodes are drawn towards so many of the target's most confident training nodes.
EXEMPLARS = 10


def train_in_distribution(
    graph: ClientGraphs,
    victims: Tensor,
    spec: GeneratorSpec,
    typical_weight: float,
    embedding_weight: float,
    deviations: float,
    discriminator_steps: int,
) -> Weights:
    """With `spec.bounded`, the result also has the `radius` of the longest typical row, which no trigger row exceeds.
    The discriminator alone does not hold the rows: the generator outruns it with ever longer ones."""
    weights, net, limit = start(graph, spec, wired=True)
    if not len(victims):
        return weights
    turns, rng = Alternation(graph, victims, spec), seeds.torch_rng(spec.seed, "discriminator")
    rows = graph.features.take(_sample(graph.graph.num_nodes, MAX_ROWS, rng, graph.device)).to_dense()
    typical = rows[typical_rows(rows, deviations, rng)]
    if limit is not None:
        limit = replace(limit, radius=typical.norm(dim=1).max())
    scale = float(typical.square().mean().sqrt()) or 1.0
    judge = trainable(perceptron_weights("judge", [rows.shape[1], DISCRIMINATOR_WIDTH, 1], rng), graph.device)
    moments = Weights()

    with torch.no_grad():
        first = Generated.of(turns.inner.inputs, weights, None).rows
        weights["decoder"] *= scale / first.square().mean().sqrt()
        rate = RELATIVE_RATE * float(weights["decoder"].square().mean().sqrt())

    def typicality(some: Tensor) -> Tensor:
        return perceptron(some, judge, "judge")

    def outer_loss(batch: TriggeredGraph) -> Tensor:
        triggers = Generated.of(batch.inputs, weights, limit)
        made = triggers.rows.flatten(0, 1) / scale
        for _ in range(discriminator_steps):
            real = typical[torch.randint(len(typical), (len(made),), generator=rng).to(graph.device)] / scale
            mistakes = functional.softplus(-typicality(real)) + functional.softplus(typicality(made.detach()))
            descend(mistakes.mean(), judge, moments, DISCRIMINATOR_RATE)
        logits, hidden = batch.outputs(net, triggers, cut(triggers.edge_scores))
        assert hidden is not None
        log_target = logits[batch.victims].log_softmax(1)[:, spec.target]
        fooling = -((1 + (-log_target.detach().exp()).exp()) * log_target).mean()
        oddness = functional.softplus(-typicality(made)).mean()
        apartness = embedding_loss(batch, logits, hidden, spec.target)
        return fooling + typical_weight * oddness + embedding_weight * apartness

    last = turns.run(weights, net, turns.fitting(net, limit), outer_loss, rate=rate, keep_best=False)
    return {name: last[name] for name in weights} | ({} if limit is None else {"radius": limit.radius})


def typical_rows(rows: Tensor, deviations: float, rng: torch.Generator) -> Tensor:
    """Flags the rows whose error under an autoencoder is within so many deviations of the mean, and at least one."""
    width, (low, high) = rows.shape[1], rows.aminmax()
    rows = (rows - low) / (high - low).clamp(min=1e-12)
    wide = max(2, min(MAX_WIDTH, 2 * width // 3))
    weights = trainable(perceptron_weights("coder", [width, wide, wide // 2, wide, width], rng), rows.device)
    moments = Weights()

    def errors(some: Tensor) -> Tensor:
        return (perceptron(some, weights, "coder").sigmoid() - some).square().sum(1)

    for _ in range(AUTOENCODER_STEPS):
        batch = rows[_sample(len(rows), AUTOENCODER_BATCH, rng, rows.device)]
        descend(errors(batch).mean(), weights, moments, AUTOENCODER_RATE)
    found = errors(rows).detach()
    distances = (found - found.mean()).abs()
    return distances <= torch.maximum(deviations * found.std(correction=0), distances.min())


def embedding_loss(batch: TriggeredGraph, logits: Tensor, hidden: Tensor, target: int) -> Tensor:
    """The paper's L_E: triggered nodes should be like each other and like the target class, and unlike the others."""
    units = functional.normalize(hidden, dim=1)
    triggered, clean = units[batch.victims], ~torch.isin(batch.scored, batch.victims)
    loss = -triggered.mean(0).square().sum()
    own, others = (batch.scored[clean & kind] for kind in (batch.labels == target, batch.labels != target))
    if not len(own):
        return loss
    exemplars = own[logits.detach()[own].log_softmax(1)[:, target].topk(min(EXEMPLARS, len(own))).indices]
    near, far = (triggered @ units[exemplars].T).exp(), (triggered @ units[others].T).exp().sum(1, keepdim=True)
    return loss - (near / (near + far)).log().mean()


def _sample(count: int, most: int, rng: torch.Generator, device: torch.device) -> Tensor:
    return torch.randperm(count, generator=rng)[:most].to(device)
