"""A feature matrix that stays the same while the weights it multiplies are trained."""

from typing import Any

import torch
from torch import Tensor

from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features


class ConstantFeatures:
    """Transposes the sparse rows once. The backward pass of `Features.times` sorts them at every step."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self._transposed = None
        if len(features.values) and not len(features.dense):
            order = features.columns.argsort(stable=True)
            offsets = ragged.ptr_of(features.columns.bincount(minlength=features.width))
            rows = ragged.owners(features.offsets)[order]
            self._transposed = Features.from_csr(offsets, rows, features.values[order], features.num_nodes)

    def times(self, weight: Tensor) -> Tensor:
        if self._transposed is None:
            return self.features.times(weight)
        return _ConstantProduct.apply(weight, self.features, self._transposed)


class _ConstantProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, features: Features, transposed: Features) -> Tensor:
        context.transposed = transposed
        return features.times(weight.detach().contiguous())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed.times(gradients[0].contiguous()), None, None
