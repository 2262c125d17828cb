"""FGGP's local loss."""

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.defenses.parts.augmented_graph import AugmentedGraph
from fedtd_fast.ops.graph_step import GraphStep

# Takes a prototype out of a softmax. Minus infinity would give NaN for a client that has none.
EXCLUDED = -1e30


def prototype_loss(step: GraphStep, graph: AugmentedGraph, temperature: float) -> Tensor:
    """What each client adds to cross-entropy: the same in a random view, the reconstruction of A⁺, and InfoNCE between
    the two views' prototypes. Only GCN and GIN have a gradient through the random view's edges."""
    codes = step.run(graph.augmented, dropout=False).logits.relu()
    scores = graph.scores(codes)
    weights = graph.sample(codes, scores, step.rand(counts=graph.by_client.sizes))
    other = step.run(graph.candidates, edge_weight=weights)

    # With classes first, softmax works across nodes, which is several times faster for few classes.
    errors = -other.logits.T.log_softmax(0).gather(0, step.labels.clamp(min=0)[None])[0]
    membership = memberships(step.logits.T.log_softmax(0), step.labels, step.train).T.contiguous()
    # Prototypes are compared by cosine, so weighted sums serve as well as means.
    anchors, partners = (step.group.rows.outer(membership, hidden) for hidden in (other.hidden, step.hidden))
    alignment = _contrast(anchors, partners, step.group.rows.sum(membership.detach()) > 0, temperature)
    return step.mean_by_client(errors, where=step.train) + graph.reconstruction_loss(scores) + alignment


def memberships(log_probabilities: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """Classes x nodes, like its input: 1 at a known label, and elsewhere the confidence at the prediction."""
    best, predicted = log_probabilities.max(0, keepdim=True)
    labels, confidence = torch.where(known, labels, predicted), best.exp().masked_fill(known, 1)
    return torch.zeros_like(log_probabilities).scatter(0, labels, confidence)


def _contrast(anchors: Tensor, partners: Tensor, present: Tensor, temperature: float) -> Tensor:
    """InfoNCE per client: a `present` class's anchor must pick its partner from among all other prototypes of both."""
    classes = present.shape[1]
    units = functional.normalize(torch.cat([partners, anchors], 1), dim=2)
    itself = functional.pad(torch.eye(classes, dtype=torch.bool, device=units.device), (0, 0, classes, 0))
    logits = (units @ units[:, classes:].mT / temperature).masked_fill(
        itself | ~present.repeat(1, 2)[..., None], EXCLUDED
    )
    picked = logits.log_softmax(1).diagonal(dim1=1, dim2=2)
    return -picked.where(present, 0).sum(1) / present.sum(1).clamp(min=1)
