"""Trains SPEAR's generator, which overwrites a few of the victim's own features."""

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.perceptron import perceptron, perceptron_weights, trainable
from fedtd_fast.attacks.generators.surrogate import WIDTH, surrogate_for
from fedtd_fast.attacks.generators.training import ENCODER_STEPS, Alternation, GeneratorSpec, Weights, train_encoder
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.data.client_graphs import ClientGraphs, Role


def feature_importance(graph: ClientGraphs, classes: int, seed: int) -> Tensor:
    """For each feature, the mean of |value x gradient| of the true class's logit in a perceptron."""
    nodes = graph.has_role(Role.TRAIN).nonzero().flatten()
    inputs, labels = ConstantFeatures(graph.features.take(nodes)), graph.labels[nodes].long()
    widths, moments = [graph.features.width, WIDTH, classes], Weights()
    weights = trainable(perceptron_weights("layer", widths, seeds.torch_rng(seed, "importance")), graph.device)
    if not len(nodes):
        return weights["layer0"].new_zeros(widths[0])
    for _ in range(ENCODER_STEPS):
        logits = perceptron(inputs.times(weights["layer0"][:-1]), weights, "layer", projected=True)
        descend(functional.cross_entropy(logits, labels), weights, moments)
    rows = inputs.dense.requires_grad_()
    (slopes,) = torch.autograd.grad(perceptron(rows, weights, "layer").gather(1, labels[:, None]).sum(), rows)
    return (rows.detach() * slopes).abs().mean(0)


def train_overwriting(
    graph: ClientGraphs, victims: Tensor, columns: Tensor, spec: GeneratorSpec, similarity_weight: float
) -> Weights:
    """The weights of the perceptron `values`, and of the surrogate whose hidden units it reads."""
    rng, net = seeds.torch_rng(spec.seed, "generator"), surrogate_for(graph, spec.classes, spec.seed)
    weights = trainable(perceptron_weights("values", [WIDTH, spec.hidden, len(columns)], rng), graph.device)
    # Adam moves a weight by about its rate in each step, whatever the scale of the features.
    gain = float(graph.features.squared_norms().mean().sqrt().nan_to_num(0)) or 1.0
    if not len(victims):
        return weights | dict(net.named_parameters())
    net.load_state_dict(train_encoder(graph, spec.classes, spec.seed))
    turns = Alternation(graph, victims, spec)

    def logits_and_values(some: TriggeredGraph, generator: Weights) -> tuple[Tensor, Tensor]:
        projected = some.features.times(net.weight1)
        with torch.no_grad():
            hidden = some.propagate(net, projected)[1][some.victims]
        values = gain * perceptron(hidden, generator, "values")
        change = (values - some.inputs.dense[:, columns]) @ net.weight1[columns]
        return some.propagate(net, projected.index_add(0, some.victims, change))[0], values

    def inner_loss(generator: Weights) -> Tensor:
        return turns.inner.cross_entropy(logits_and_values(turns.inner, generator)[0])

    def outer_loss(batch: TriggeredGraph) -> Tensor:
        (logits, values), rows = logits_and_values(batch, weights), batch.inputs.dense
        # The paper's mean is over all nodes, of which those without a trigger add nothing.
        oddness = (1 - functional.cosine_similarity(rows, rows.index_copy(1, columns, values))).sum()
        share = turns.victim_weight / graph.graph.num_nodes
        return batch.cross_entropy(logits, turns.victim_weight) + similarity_weight * share * oddness

    best = turns.run(weights, net, inner_loss, outer_loss)
    return best | {"values1": gain * best["values1"]}
