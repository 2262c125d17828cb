"""FGGP's local loss."""

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.defenses.parts.augmented_graph import AugmentedGraph
from fedtd_fast.ops.passes import Group
from fedtd_fast.ops.softmax import log_softmax, softmax
from fedtd_fast.training.graphs.step import GraphStep

# Takes a prototype out of a softmax. Minus infinity would give NaN for a client that has none.
EXCLUDED = -1e30


class PrototypeLoss:
    """What each client adds to cross-entropy in one round: the same in a random view, the reconstruction of A⁺, and
    InfoNCE between the two views' prototypes. Only GCN and GIN have a gradient through the random view's edges."""

    def __init__(self, group: Group, graph: AugmentedGraph, temperature: float) -> None:
        self.graph, self._temperature, rows = graph, temperature, group.rows
        self._truth = group.labels.clamp(min=0)[:, None]
        self._shares = (group.train / -rows.spread(rows.sum(group.train.float())).clamp(min=1))[:, None]

    def __call__(self, step: GraphStep) -> Tensor:
        graph, rows = self.graph, step.group.rows
        codes = step.run(graph.augmented, dropout=False).logits.relu()
        scores = graph.scores(codes)
        weights = graph.sample(codes, scores, step.rand(counts=graph.by_client.sizes))
        other = step.run(graph.candidates, edge_weight=weights)
        errors = rows.sum(log_softmax(other.logits).gather(1, self._truth) * self._shares)[:, 0]

        confidence, labels = likeliest(softmax(step.logits), step.labels, step.train)
        membership = torch.zeros_like(step.logits).scatter_(1, labels[:, None], confidence[:, None])
        # Prototypes are compared by cosine, so weighted sums serve as well as means.
        anchors, partners = (rows.outer(membership, hidden) for hidden in (other.hidden, step.hidden))
        alignment = _contrast(anchors, partners, rows.sum(membership.detach()) > 0, self._temperature)
        return errors + graph.reconstruction_loss(scores) + alignment


def likeliest(probabilities: Tensor, labels: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Each node's confidence and class: 1 and its label where that is known, and elsewhere the prediction's."""
    best, predicted = probabilities.max(1)
    return best.masked_fill(known, 1), labels.long().where(known, predicted)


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
