"""The graph networks that the fused kernels run, as a list of layers, and the order of their parameters."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, get_args

from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import MAX_WIDTH

MAX_UNITS = 4096
MAX_LAYERS = 8
MAX_PARAMETERS = 2**30
HEADS = (1, 2, 4, 8, 16)

Backbone = Literal["gcn", "sage", "gat", "gin"]
# Each of these three is in the order of its enum in csrc/common/network/shape.h.
Readout = Literal["node", "sum", "mean", "max"]
Mixing = Literal["gcn", "sage", "gat", "sum", "none"]
Activation = Literal["none", "relu", "elu"]


@dataclass(frozen=True)
class Layer:
    """Its input times a weight matrix, mixed over the graph, plus a bias. Then, each where asked for: the activation, a
    LayerNorm, the addition of the output of the layer `skip` places before, and dropout.

    GraphSAGE keeps the neighbours' weights and the node's own side by side. GAT's unit u belongs to head u mod `heads`.
    """

    number: int
    mixing: Mixing
    inputs: int
    units: int
    heads: int = 1
    activation: Activation = "none"
    layer_norm: bool = False
    skip: int = 0
    drops: bool = False

    @property
    def parts(self) -> int:
        return 2 if self.mixing == "sage" else 1

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By role. The first matrix has a row per feature, so that a client can hold only some; the rest, per unit."""
        rows, columns = (self.inputs, self.units) if self.number == 1 else (self.units, self.inputs)
        vectors = ["bias"] + ["source", "target"] * (self.mixing == "gat")
        vectors += ["norm_weight", "norm_bias"] * self.layer_norm
        return {"weight": (rows, self.parts * columns)} | dict.fromkeys(vectors, (self.units,))

    def name(self, role: str) -> str:
        """That of the parameter with this role."""
        return role if self.number == 1 and role.startswith("norm_") else f"{role}{self.number}"


@dataclass(frozen=True)
class Network:
    """`layers` rounds of message passing. For nodes the last gives the logits; any other `readout` pools each graph's
    nodes and ends with a linear layer.

    `residual` adds its input to the output of each round that keeps the width. GAT applies `dropout` to its inputs and
    attention too. A round of GIN is a sum over a node and its neighbours, and then a perceptron of two layers.
    """

    kind: Backbone
    features: int
    hidden: int
    classes: int
    heads: int = 1
    dropout: float = 0.5
    layer_norm: bool = False
    layers: int = 2
    residual: bool = False
    readout: Readout = "node"

    def __post_init__(self) -> None:
        if self.kind not in get_args(Backbone):
            raise InputError(f"a network is gcn, sage, gat or gin, but got {self.kind!r}.")
        if self.readout not in get_args(Readout):
            raise InputError(f"a network's readout is node, sum, mean or max, but got {self.readout!r}.")
        limits = {"features": MAX_WIDTH, "hidden": MAX_UNITS, "classes": MAX_UNITS, "layers": MAX_LAYERS}
        for name, limit in limits.items():
            if not 1 <= getattr(self, name) <= limit:
                raise InputError(f"a network's {name} must be 1 to {limit:,}, but got {getattr(self, name):,}.")
        if self.heads not in (HEADS if self.kind == "gat" else (1,)) or self.hidden % self.heads:
            raise InputError(f"model.heads must be in {HEADS} and divide model.hidden for gat, and 1 otherwise.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"model.dropout must be at least 0 and below 1, but got {self.dropout}.")
        if self.size > MAX_PARAMETERS:
            raise InputError(f"the network has {self.size:,} parameters, past the limit of {MAX_PARAMETERS:,}.")

    @functools.cached_property
    def stack(self) -> tuple[Layer, ...]:
        """Every layer with weights, in order. A readout pools the input of the last."""
        stack: list[Layer] = []
        activation: Activation = "elu" if self.kind == "gat" else "relu"
        for depth in range(self.layers):
            start, inputs = len(stack), self.hidden if depth else self.features
            if self.kind == "gin":
                stack.append(Layer(start + 1, "sum", inputs, self.hidden, activation=activation))
                inputs = self.hidden
            number = len(stack) + 1
            mixing: Mixing = "none" if self.kind == "gin" else self.kind
            if depth == self.layers - 1 and not self.pools:
                return (*stack, Layer(number, mixing, inputs, self.classes))
            skip = number - start if self.residual and depth else 0
            stack.append(
                Layer(number, mixing, inputs, self.hidden, self.heads, activation, self.layer_norm, skip, drops=True)
            )
        return (*stack, Layer(len(stack) + 1, "none", self.hidden, self.classes))

    @property
    def pools(self) -> bool:
        """Whether it classifies whole graphs."""
        return self.readout != "node"

    @property
    def parts(self) -> int:
        return self.stack[0].parts

    @property
    def row_width(self) -> int:
        """The length of one feature's row of W₁."""
        return self.parts * self.stack[0].units

    @property
    def hidden_units(self) -> int:
        """How many the last layer takes in. In a network of one layer, the logits stand in for them."""
        return self.hidden if len(self.stack) > 1 else self.classes

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {layer.name(role): shape for layer in self.stack for role, shape in layer.shapes.items()}

    @functools.cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())
