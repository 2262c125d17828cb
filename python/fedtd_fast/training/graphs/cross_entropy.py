"""The loss that every term adds to or changes, for the torch trainers."""

from collections.abc import Sequence

from torch import Tensor

from fedtd_fast.ops.fused.batch import class_counts
from fedtd_fast.ops.passes import Group
from fedtd_fast.ops.softmax import log_softmax
from fedtd_fast.ops.terms.base import Term
from fedtd_fast.training.graphs.step import GraphStep


class CrossEntropy:
    """The sum over clients of their means over training rows, with the offsets and weights that `terms` ask for."""

    def __init__(self, whole: Group, terms: Sequence[Term]) -> None:
        self._whole, self._terms = whole, terms
        self._by_class: tuple[list[Tensor], list[Tensor]] | None = None

    def __call__(self, step: GraphStep) -> Tensor:
        group = step.group
        if (key := (CrossEntropy, *map(type, self._terms))) not in group.derived:
            group.derived[key] = self._targets_of(group, step.logits.shape[1])
        return log_softmax(self.shifted(step.logits, group.rows.owner)).flatten() @ group.derived[key]

    def shifted(self, logits: Tensor, owner: Tensor) -> Tensor:
        return sum(
            (offsets.index_select(0, owner) for offsets in self._offsets_and_weights(logits.shape[1])[0]), logits
        )

    def _targets_of(self, group: Group, classes: int) -> Tensor:
        """Rows x classes, flat: minus a training row's share of the loss at its label, and elsewhere 0."""
        owner, labels = group.rows.owner[group.train_rows], group.labels[group.train_rows]
        shares = -1 / owner.bincount()[owner]
        for weights in self._offsets_and_weights(classes)[1]:
            shares = shares * weights[owner, labels]
        return shares.new_zeros(group.rows.rows * classes).scatter_(0, group.train_rows * classes + labels, shares)

    def _offsets_and_weights(self, classes: int) -> tuple[list[Tensor], list[Tensor]]:
        if self._by_class is None and self._terms:
            whole = self._whole
            counts = class_counts(whole.labels, whole.train, whole.rows.owner, (len(whole.rows), classes))
            self._by_class = (
                [found for term in self._terms if (found := term.logit_offsets(counts)) is not None],
                [found for term in self._terms if (found := term.class_weights(counts)) is not None],
            )
        return self._by_class or ([], [])
