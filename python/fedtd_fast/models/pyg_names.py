"""Our networks' parameters as the state of a module that is made of PyG's layers.

Its convolutions are `conv1`, `conv2` and so on. Each may be followed by a `torch.nn.LayerNorm`: `norm`, `norm2` and so
on. A `GINConv` wraps `Sequential(Linear, ReLU, Linear)`, and the `Linear` after a readout is `head`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedtd_fast.ops.network import Layer, Network


def translated(network: Network, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """It only moves values, and adds none."""
    state: dict[str, Tensor] = {}
    inputs: Tensor | slice = slice(None)
    for layer in network.stack:
        own = {role: parameters[layer.name(role)] for role in layer.shapes}
        # PyG keeps each head's units together.
        units = torch.arange(layer.units).view(-1, layer.heads).T.flatten()
        parts = own.pop("weight").chunk(layer.parts, 1)
        weights = [(part.T if layer.number == 1 else part)[units][:, inputs] for part in parts]
        state |= _entries(network, layer, weights, {role: vector[units] for role, vector in own.items()})
        inputs = units
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}


def _entries(network: Network, layer: Layer, weights: list[Tensor], vectors: dict[str, Tensor]) -> dict[str, Tensor]:
    depth, bias = (layer.number + 1) // 2 if network.kind == "gin" else layer.number, vectors["bias"]
    if network.pools and layer is network.stack[-1]:
        return {"head.weight": weights[0], "head.bias": bias}
    if network.kind == "gin":
        place = 0 if layer.mixing == "sum" else 2
        entries = {f"nn.{place}.weight": weights[0], f"nn.{place}.bias": bias}
    elif network.kind == "sage":
        entries = {"lin_l.weight": weights[0], "lin_l.bias": bias, "lin_r.weight": weights[1]}
    else:
        entries = {"lin.weight": weights[0], "bias": bias}
    if network.kind == "gat":
        entries["att_src"] = vectors["source"].view(1, layer.heads, -1)
        entries["att_dst"] = vectors["target"].view(1, layer.heads, -1)
    entries = {f"conv{depth}.{name}": value for name, value in entries.items()}
    if layer.layer_norm:
        norm = "norm" if depth == 1 else f"norm{depth}"
        entries |= {f"{norm}.weight": vectors["norm_weight"], f"{norm}.bias": vectors["norm_bias"]}
    return entries
