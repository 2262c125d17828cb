"""The loss of link prediction, for the torch trainers."""

from torch import Tensor
from torch.nn.functional import softplus

from fedtd_fast.data.link_graphs import LinkGraphs
from fedtd_fast.ops.pairs import edge_counts
from fedtd_fast.training.graphs.step import GraphStep


class LinkLoss:
    """The sum over clients of the mean binary cross-entropy on their links and on as many non-links.

    The model's outputs are embeddings, and a pair's logit is their inner product. Every step draws new non-links.
    """

    def __init__(self, data: LinkGraphs) -> None:
        self._positives, self._negatives = data.positives, data.negatives
        counts = edge_counts(data.links), data.negatives.counts
        self._shares = [(1 / (counts[0] + counts[1])).repeat_interleave(count) for count in counts]

    def __call__(self, step: GraphStep) -> Tensor:
        negatives = self._negatives.pattern(step.rand(counts=self._negatives.counts))
        linked, apart = (pairs.pair_products(step.logits, step.logits) for pairs in (self._positives, negatives))
        return softplus(-linked) @ self._shares[0] + softplus(apart) @ self._shares[1]
