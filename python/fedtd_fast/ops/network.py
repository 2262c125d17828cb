"""The two-layer graph networks that the fused kernels run, and the order of their parameters in a flat vector."""

import math
from dataclasses import dataclass
from typing import Literal

from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import MAX_WIDTH

MAX_UNITS = 4096
MAX_PARAMETERS = 2**30
HEADS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Network:
    """X·W₁, mixed over the graph, activated, (layer-normalised,) dropped out, times W₂, and mixed again.

    GraphSAGE keeps the neighbours' weights and the node's own side by side. GAT's hidden unit u belongs to head
    u mod `heads`, and it applies `dropout` to its inputs and attention too.
    """

    kind: Literal["gcn", "sage", "gat"]
    features: int
    hidden: int
    classes: int
    heads: int = 1
    dropout: float = 0.5
    layer_norm: bool = False

    def __post_init__(self) -> None:
        if self.kind not in ("gcn", "sage", "gat"):
            raise InputError(f"a network is gcn, sage or gat, but got {self.kind!r}.")
        for name, limit in (("features", MAX_WIDTH), ("hidden", MAX_UNITS), ("classes", MAX_UNITS)):
            if not 1 <= getattr(self, name) <= limit:
                raise InputError(f"a network's {name} must be 1 to {limit:,}, but got {getattr(self, name):,}.")
        if self.heads not in (HEADS if self.kind == "gat" else (1,)) or self.hidden % self.heads:
            raise InputError(f"model.heads must be in {HEADS} and divide model.hidden for gat, and 1 otherwise.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"model.dropout must be at least 0 and below 1, but got {self.dropout}.")
        if self.size > MAX_PARAMETERS:
            raise InputError(f"the network has {self.size:,} parameters, past the limit of {MAX_PARAMETERS:,}.")

    @property
    def parts(self) -> int:
        return 2 if self.kind == "sage" else 1

    @property
    def row_width(self) -> int:
        """The length of one feature's row of W₁."""
        return self.parts * self.hidden

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, classes = (self.hidden,), (self.classes,)
        attends = self.kind == "gat"
        return {
            "weight1": (self.features, self.row_width),
            "bias1": hidden,
            **({"source1": hidden, "target1": hidden} if attends else {}),
            **({"norm_weight": hidden, "norm_bias": hidden} if self.layer_norm else {}),
            "weight2": (self.classes, self.row_width),
            "bias2": classes,
            **({"source2": classes, "target2": classes} if attends else {}),
        }

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())
