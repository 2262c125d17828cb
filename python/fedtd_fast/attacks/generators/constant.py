"""A feature matrix that stays the same while the weights it multiplies are trained."""

import functools

from torch import Tensor

from fedtd_fast.ops.features import Features
from fedtd_fast.ops.sparse import Pattern, Sparse


class ConstantFeatures:
    """Transposes the sparse rows once. The backward pass of `Features.times` sorts them at every step."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self._sparse = Sparse(Pattern(features.offsets, features.columns, features.width), features.values)

    def times(self, weight: Tensor) -> Tensor:
        features = self.features
        if len(features.dense) == features.num_nodes:
            return features.dense @ weight
        sparse = self._sparse @ weight
        return sparse.index_add(0, features.dense_nodes, features.dense @ weight) if len(features.dense) else sparse

    @functools.cached_property
    def dense(self) -> Tensor:
        return self.features.to_dense()

    @functools.cached_property
    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        """Of each row, as columns."""
        width = self.features.width
        mean = self.times(self.features.values.new_full((width, 1), 1 / width))
        return mean, (self.features.squared_norms()[:, None] / width - mean.square()).clamp(min=0)
