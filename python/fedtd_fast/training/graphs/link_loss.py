"""The loss of link prediction."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedtd_fast import seeds
from fedtd_fast.data.link_graphs import LinkGraphs
from fedtd_fast.ops.pairs import edge_counts
from fedtd_fast.ops.segments import Segments
from fedtd_fast.training.graphs.step import GraphStep, step_key
from fedtd_fast.training.trainer import Training


class LinkLoss:
    """The sum over clients of the mean binary cross-entropy on their links and on as many non-links.

    The model's outputs are embeddings, and a pair's logit is their inner product. Every step draws new non-links.
    """

    def __init__(self, data: LinkGraphs) -> None:
        self._data = data

    def __call__(self, step: GraphStep) -> Tensor:
        negatives = self._data.negatives
        draws = Segments(negatives.ptr).draw(_key_of_draws(step.key), step.clients)
        both = self._data.positives, negatives.pattern(draws)
        linked, apart = (pairs.pair_products(step.logits, step.logits) for pairs in both)
        return softplus(-linked) @ self._shares[0] + softplus(apart) @ self._shares[1]

    def kernel_fields(self, training: Training) -> dict[str, Any]:
        """`Links` in csrc/common/network/terms/terms.h. A term's own phase may take one step after the usual ones."""
        links, steps = self._data.links, range(training.schedule.steps + 1)
        keys = [_key_of_draws(step_key(training.seed, training.round, number, 0)) for number in steps]
        fields = self._data.negatives.kernel_fields | {
            "offsets": links.offsets,
            "neighbors": links.neighbors,
            "step_keys": torch.tensor(keys, device=self._data.device),
        }
        return {f"links.{name}": value for name, value in fields.items()}

    @cached_property
    def _shares(self) -> list[Tensor]:
        counts = edge_counts(self._data.links), self._data.negatives.counts
        return [(1 / (counts[0] + counts[1])).repeat_interleave(count) for count in counts]


def _key_of_draws(step: int) -> int:
    return seeds.key(step, "non-links")
