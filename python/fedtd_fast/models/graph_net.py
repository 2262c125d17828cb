"""GCN, GraphSAGE and GAT in plain torch, with the parameters of the fused kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.network import Network
from fedtd_fast.settings import Count, ShareBelowOne

ATTENTION_SLOPE = 0.2


@dataclass
class Gcn:
    hidden: Count = 32
    dropout: ShareBelowOne = 0.5
    layer_norm: bool = False

    def network(self, features: int, classes: int) -> Network:
        return Network("gcn", features, self.hidden, classes, 1, self.dropout, self.layer_norm)


@dataclass
class Sage(Gcn):
    def network(self, features: int, classes: int) -> Network:
        return Network("sage", features, self.hidden, classes, 1, self.dropout, self.layer_norm)


@dataclass
class Gat(Gcn):
    """`hidden` counts the units of all heads together."""

    hidden: Count = 64
    dropout: ShareBelowOne = 0.6
    heads: Count = 8

    def network(self, features: int, classes: int) -> Network:
        return Network("gat", features, self.hidden, classes, self.heads, self.dropout, self.layer_norm)


class GraphNet(nn.Module):
    """Called like a PyG model. `edge_index` lists both directions and no loops; only GCN reads `edge_weight`."""

    weight1: Tensor
    weight2: Tensor
    norm_weight: Tensor
    norm_bias: Tensor

    def __init__(self, network: Network, generator: torch.Generator) -> None:
        super().__init__()
        self.network = network
        for name, shape in network.shapes.items():
            self.register_parameter(name, nn.Parameter(_initial_value(name, shape, network, generator)))

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        hidden = self.embed(self.drop_inputs(x) @ self.weight1, edge_index, edge_weight)
        return self.classify(hidden, edge_index, edge_weight)

    def run(self, features: Features, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the hidden units, without making the features dense."""
        hidden = self.embed(features.times(self.weight1), edge_index)
        return self.classify(hidden, edge_index), hidden

    def drop_inputs(self, x: Tensor) -> Tensor:
        """As in the fused kernels, a slope along the features is taken at the first layer's input, after dropout."""
        return x + (self._drop(x) - x).detach() if self.network.kind == "gat" else x

    def embed(self, projected: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """The hidden units, before dropout, from X·W₁."""
        return self.activate(self._mix(1, projected, edge_index, edge_weight))

    def activate(self, mixed: Tensor) -> Tensor:
        hidden = functional.elu(mixed) if self.network.kind == "gat" else mixed.relu()
        if self.network.layer_norm:
            return functional.layer_norm(hidden, hidden.shape[1:], self.norm_weight, self.norm_bias)
        return hidden

    def classify(self, hidden: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        weight = torch.cat(self.weight2.chunk(self.network.parts, 1))
        return self._mix(2, self._drop(hidden) @ weight.T, edge_index, edge_weight)

    def pyg_state(self) -> dict[str, Tensor]:
        """The state of a module with PyG's layers as `conv1` and `conv2`, and `torch.nn.LayerNorm` as `norm`."""
        network, own = self.network, {name: value.detach() for name, value in self.named_parameters()}
        by_head = torch.arange(network.hidden).view(-1, network.heads).T.flatten()
        first = [part[:, by_head].T for part in own["weight1"].chunk(network.parts, 1)]
        second = [part[:, by_head] for part in own["weight2"].chunk(network.parts, 1)]
        state: dict[str, Tensor] = {}
        for layer, weights, units, heads in ((1, first, by_head, network.heads), (2, second, slice(None), 1)):
            bias = own[f"bias{layer}"][units]
            if network.kind == "sage":
                entries = {"lin_l.weight": weights[0], "lin_l.bias": bias, "lin_r.weight": weights[1]}
            else:
                entries = {"lin.weight": weights[0], "bias": bias}
            if network.kind == "gat":
                entries["att_src"] = own[f"source{layer}"][units].view(1, heads, -1)
                entries["att_dst"] = own[f"target{layer}"][units].view(1, heads, -1)
            state |= {f"conv{layer}.{name}": value for name, value in entries.items()}
        if network.layer_norm:
            state |= {"norm.weight": own["norm_weight"][by_head], "norm.bias": own["norm_bias"][by_head]}
        return {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}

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

    def _mix(self, layer: Literal[1, 2], values: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        if self.network.kind == "gcn":
            mixed = _normalised_sum(values, edge_index, edge_weight)
        elif self.network.kind == "sage":
            mixed = _mean_plus_own(values, edge_index)
        else:
            mixed = self._attend(layer, values, edge_index)
        return mixed + self.get_parameter(f"bias{layer}")

    def _attend(self, layer: Literal[1, 2], values: Tensor, edge_index: Tensor) -> Tensor:
        heads = self.network.heads if layer == 1 else 1
        loops = torch.arange(len(values), device=values.device).expand(2, -1)
        source, target = torch.cat([edge_index, loops], 1)
        as_source = (values * self.get_parameter(f"source{layer}")).unflatten(1, (-1, heads)).sum(1)
        as_target = (values * self.get_parameter(f"target{layer}")).unflatten(1, (-1, heads)).sum(1)
        scores = functional.leaky_relu(as_source[source] + as_target[target], ATTENTION_SLOPE)
        peak = torch.full_like(as_source, -math.inf)
        peak = peak.scatter_reduce(0, target[:, None].expand_as(scores), scores.detach(), "amax")
        weights = (scores - peak[target]).exp()
        weights = self._drop(weights / torch.zeros_like(peak).index_add(0, target, weights)[target])
        messages = (values.unflatten(1, (-1, heads))[source] * weights[:, None]).flatten(1)
        return torch.zeros_like(values).index_add(0, target, messages)


def _normalised_sum(values: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
    source, target = edge_index
    weight = values.new_ones(len(source)) if edge_weight is None else edge_weight
    scale = values.new_ones(len(values)).index_add(0, target, weight).rsqrt()[:, None]
    scaled = values * scale
    messages = scaled.index_select(0, source)
    return scale * scaled.index_add(0, target, messages if edge_weight is None else messages * edge_weight[:, None])


def _mean_plus_own(values: Tensor, edge_index: Tensor) -> Tensor:
    source, target = edge_index
    sent, own = values.chunk(2, 1)
    degrees = target.bincount(minlength=len(values)).clamp(min=1)[:, None]
    return own + torch.zeros_like(sent).index_add(0, target, sent.index_select(0, source)) / degrees


def _initial_value(name: str, shape: tuple[int, ...], network: Network, generator: torch.Generator) -> Tensor:
    """Glorot for weights and attention, with PyG's fan counts for GCN and GAT."""
    if "bias" in name or name == "norm_weight":
        return torch.full(shape, float(name == "norm_weight"))
    heads = network.heads if name.endswith("1") else 1
    fans = shape[0] + network.hidden if len(shape) == 2 else heads + shape[0] // heads
    bound = math.sqrt(6 / fans)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
