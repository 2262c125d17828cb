"""GCN, GraphSAGE, GAT and GIN in plain torch, with the parameters of the fused kernels."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast.errors import InputError
from fedtd_fast.models import pyg_names
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.network import MAX_LAYERS, Backbone, Layer, Network, Readout
from fedtd_fast.settings import Count, ShareBelowOne

ATTENTION_SLOPE = 0.2


@dataclass
class Gcn:
    backbone: ClassVar[Backbone] = "gcn"

    hidden: Count = 32
    """Hidden units, of all heads together."""
    dropout: ShareBelowOne = 0.5
    """On the hidden units, and for `gat` on inputs and attention too."""
    layer_norm: bool = False
    """A LayerNorm after each round's activation. `fedtd` and `fedtge` turn it on."""
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)] = field(default=2, kw_only=True)
    """Rounds of message passing."""
    residual: bool = field(default=False, kw_only=True)
    """A round that keeps the width adds its input to its output, after the norm. On nodes that takes three layers."""

    def network(self, features: int, classes: int, readout: Readout = "node") -> Network:
        sizes = features, self.hidden, classes, getattr(self, "heads", 1)
        return Network(self.backbone, *sizes, self.dropout, self.layer_norm, self.layers, self.residual, readout)


@dataclass
class Sage(Gcn):
    backbone = "sage"


@dataclass
class Gin(Gcn):
    backbone = "gin"


@dataclass
class Gat(Gcn):
    """`hidden` counts the units of all heads together."""

    backbone = "gat"

    hidden: Count = 64
    dropout: ShareBelowOne = 0.6
    heads: Count = 8
    """Attention heads: 1, 2, 4, 8 or 16."""


class GraphNet(nn.Module):
    """Called like a PyG model. `edge_index` lists both directions and no loops; only GCN and GIN read `edge_weight`.

    A network that pools takes each node's graph number as `batch`. Without it, all nodes form one graph.
    """

    weight1: Tensor
    weight2: Tensor
    norm_weight: Tensor
    norm_bias: Tensor

    def __init__(self, network: Network, generator: torch.Generator) -> None:
        super().__init__()
        self.network, self.outputs = network, network.classes
        for layer in network.stack:
            for role in layer.shapes:
                self.register_parameter(layer.name(role), nn.Parameter(_initial_value(layer, role, generator)))

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, batch: Tensor | None = None
    ) -> Tensor:
        hidden = self.embed(self.drop_inputs(x) @ self.weight1, edge_index, edge_weight, batch)
        return self.classify(hidden, edge_index, edge_weight)

    def run(self, features: Features, edge_index: Tensor, batch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits and the hidden units, without making the features dense."""
        hidden = self.embed(features.times(self.weight1), edge_index, batch=batch)
        return self.classify(hidden, edge_index), hidden

    def drop_inputs(self, x: Tensor) -> Tensor:
        """As in the fused kernels, a slope along the features is taken at the first layer's input, after dropout."""
        return x + (self._drop(x) - x).detach() if self.network.kind == "gat" else x

    def embed(
        self, projected: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, batch: Tensor | None = None
    ) -> Tensor:
        """From X·W₁, what the last layer takes in: a node's units before dropout, or a graph's pooled ones."""
        stack = self.network.stack
        hidden = self.activate(self._mix(stack[0], projected, edge_index, edge_weight))
        outputs: list[Tensor] = []
        for before, layer in itertools.pairwise(stack[:-1]):
            outputs.append(self._drop(hidden) if before.drops else hidden)
            hidden = self.activate(self._convolve(layer, outputs[-1], edge_index, edge_weight), layer)
            if layer.skip:
                hidden = hidden + outputs[-layer.skip]
        return pooled(self._drop(hidden), batch, self.network.readout) if self.network.pools else hidden

    def activate(self, mixed: Tensor, layer: Layer | None = None) -> Tensor:
        """The activation and the norm of a layer, by default the first."""
        layer = layer or self.network.stack[0]
        if layer.activation != "none":
            mixed = functional.elu(mixed) if layer.activation == "elu" else mixed.relu()
        if not layer.layer_norm:
            return mixed
        gain, shift = self._own(layer, "norm_weight"), self._own(layer, "norm_bias")
        return functional.layer_norm(mixed, mixed.shape[1:], gain, shift)

    def classify(self, hidden: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """The logits, from what `embed` gave."""
        stack = self.network.stack
        if len(stack) == 1:
            return hidden
        drops = stack[-2].drops and not self.network.pools
        return self._convolve(stack[-1], self._drop(hidden) if drops else hidden, edge_index, edge_weight)

    def pyg_state(self) -> dict[str, Tensor]:
        """The state of the same network made of PyG's layers: see `pyg_names`."""
        return pyg_names.translated(self.network, {name: value.detach() for name, value in self.named_parameters()})

    @torch.no_grad()
    def load_pyg_state(self, state: Mapping[str, Tensor]) -> None:
        """`pyg_state` only moves values, so what it makes of their own positions says where each one belongs."""
        nn.utils.vector_to_parameters(torch.arange(self.network.size, dtype=torch.float64), self.parameters())
        values = torch.empty(self.network.size)
        for name, positions in self.pyg_state().items():
            if name not in state or state[name].shape != positions.shape:
                raise InputError(f"this {self.network.kind} needs a tensor {name} of shape {tuple(positions.shape)}.")
            values[positions.long()] = state[name].float()
        nn.utils.vector_to_parameters(values, self.parameters())

    def _drop(self, values: Tensor) -> Tensor:
        return functional.dropout(values, self.network.dropout, self.training)

    def _own(self, layer: Layer, role: str) -> Tensor:
        return getattr(self, layer.name(role))

    def _convolve(self, layer: Layer, inputs: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        weight = torch.cat(self._own(layer, "weight").chunk(layer.parts, 1))
        return self._mix(layer, inputs @ weight.T, edge_index, edge_weight)

    def _mix(self, layer: Layer, values: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        if layer.mixing == "gcn":
            values = _normalised_sum(values, edge_index, edge_weight)
        elif layer.mixing == "sage":
            values = _mean_plus_own(values, edge_index)
        elif layer.mixing == "gat":
            values = self._attend(layer, values, edge_index)
        elif layer.mixing == "sum":
            values = _sum_with_own(values, edge_index, edge_weight)
        return values + self._own(layer, "bias")

    def _attend(self, layer: Layer, values: Tensor, edge_index: Tensor) -> Tensor:
        heads = layer.heads
        loops = torch.arange(len(values), device=values.device).expand(2, -1)
        source, target = torch.cat([edge_index, loops], 1)
        as_source = (values * self._own(layer, "source")).unflatten(1, (-1, heads)).sum(1)
        as_target = (values * self._own(layer, "target")).unflatten(1, (-1, heads)).sum(1)
        scores = functional.leaky_relu(as_source[source] + as_target[target], ATTENTION_SLOPE)
        peak = torch.full_like(as_source, -math.inf)
        peak = peak.scatter_reduce(0, target[:, None].expand_as(scores), scores.detach(), "amax")
        weights = (scores - peak[target]).exp()
        weights = self._drop(weights / torch.zeros_like(peak).index_add(0, target, weights)[target])
        messages = (values.unflatten(1, (-1, heads))[source] * weights[:, None]).flatten(1)
        return torch.zeros_like(values).index_add(0, target, messages)


def pooled(values: Tensor, batch: Tensor | None, readout: Readout) -> Tensor:
    """A row per graph from a row per node."""
    batch = values.new_zeros(len(values), dtype=torch.long) if batch is None else batch.long()
    counts = batch.bincount()[:, None]
    empty = values.new_zeros(len(counts), values.shape[1])
    if readout == "max":
        # From minus infinity, since a starting value that ties with the maximum would take part of its gradient.
        peaks = (empty - math.inf).scatter_reduce(0, batch[:, None].expand_as(values), values, "amax")
        return peaks.where(counts > 0, 0)
    sums = empty.index_add(0, batch, values)
    return sums if readout == "sum" else sums / counts.clamp(min=1)


def _sum_with_own(values: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
    source, target = edge_index
    messages = values.index_select(0, source)
    return values.index_add(0, target, messages if edge_weight is None else messages * edge_weight[:, None])


def _normalised_sum(values: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
    weight = values.new_ones(edge_index.shape[1]) if edge_weight is None else edge_weight
    scale = values.new_ones(len(values)).index_add(0, edge_index[1], weight).rsqrt()[:, None]
    return scale * _sum_with_own(values * scale, edge_index, edge_weight)


def _mean_plus_own(values: Tensor, edge_index: Tensor) -> Tensor:
    source, target = edge_index
    sent, own = values.chunk(2, 1)
    degrees = target.bincount(minlength=len(values)).clamp(min=1)[:, None]
    return own + torch.zeros_like(sent).index_add(0, target, sent.index_select(0, source)) / degrees


def _initial_value(layer: Layer, role: str, generator: torch.Generator) -> Tensor:
    """Glorot, with PyG's fan counts, for the convolutions and attention. The plain linear layers have torch's bound."""
    shape = layer.shapes[role]
    if "bias" in role or role == "norm_weight":
        return torch.full(shape, float(role == "norm_weight"))
    fans = layer.inputs + layer.units if role == "weight" else layer.heads + layer.units // layer.heads
    bound = layer.inputs**-0.5 if layer.mixing in ("sum", "none") else math.sqrt(6 / fans)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
