"""What the batched trainer needs of a model."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from fedtd_fast.models.batched.inputs import Dropout, Inputs
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.passes import Pass

# Parameters and running statistics by name, each with a first dimension for the clients. A matrix that is `by_feature`
# has the rows that they hold instead.
Stacked = Mapping[str, Tensor]


class BatchedNet(Protocol):
    floats_per_node: int
    """About how many a pass keeps for its backward pass."""

    def by_feature(self, slopes: bool) -> Mapping[str, bool]:
        """The matrices that multiply the sparse features, each with a flag if it is stored with a column per feature.

        Without any, the model takes its features dense. `slopes` says whether a loss will take slopes along them.
        """

    def counters(self, clients: int) -> dict[str, Tensor]:
        """The buffers that training changes and that are not federated, at their first values."""

    def run(self, own: Stacked, x: Inputs, edges: Adjacency, dropout: Dropout, *, training: bool, dense: bool) -> Pass:
        """`dense` says that `by_feature` gave nothing."""
