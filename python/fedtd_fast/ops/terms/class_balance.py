"""Two ways in which cross-entropy can allow for a client's uneven classes."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedtd_fast.ops.fused.batch import class_counts
from fedtd_fast.ops.terms.base import KernelCall, Term


@dataclass(frozen=True)
class LabelPrior(Term):
    """Logit adjustment (Menon et al., ICLR 2021): cross-entropy and validation see the logits plus the logarithm of the
    client's own label counts, each raised by one. The shared model then need not learn any client's skew."""

    @staticmethod
    def offsets(labels: Tensor, training: Tensor, owners: Tensor, shape: tuple[int, int]) -> Tensor:
        """`shape` is clients x classes. The others have a value per node; `training` flags those to count."""
        return LabelPrior.of_counts(class_counts(labels, training, owners, shape))

    @staticmethod
    def of_counts(counts: Tensor) -> Tensor:
        # In float64, because torch's vector and scalar logarithms may differ in the last place.
        return counts.double().log1p().float()

    def kernel_fields(self, call: KernelCall) -> dict[str, dict[str, Any]]:
        counts = call.batch.training_counts(call.labels, call.roles, call.classes)
        return {"label_prior": {"offsets": self.of_counts(counts)}}

    def logit_offsets(self, counts: Tensor) -> Tensor:
        return self.of_counts(counts)


@dataclass(frozen=True)
class ClassWeights(Term):
    """Each class that a client has weighs the same in its cross-entropy, as under scikit-learn's `balanced`.

    A sample's loss is multiplied by its class's weight, and a step's sum is divided by its number of samples.
    """

    @staticmethod
    def of_counts(counts: Tensor) -> Tensor:
        """From clients x classes: samples / (classes present x the class's samples)."""
        shares = counts * (counts > 0).sum(1, keepdim=True)
        return (counts.sum(1, keepdim=True).double() / shares.clamp(min=1)).float()

    def kernel_fields(self, call: KernelCall) -> dict[str, dict[str, Any]]:
        counts = call.batch.training_counts(call.labels, call.roles, call.classes)
        return {"class_weights": {"weights": self.of_counts(counts)}}

    def class_weights(self, counts: Tensor) -> Tensor:
        return self.of_counts(counts)
