"""Which parameters belong to a model's normalisation layers."""

import re

from torch import nn

from fedtd_fast.models.graph_net import GraphNet


def norm_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The trainable ones of the LayerNorms, or without any, of the other normalisation layers."""
    if isinstance(module, GraphNet):
        return [value for name, value in module.named_parameters() if name.startswith("norm_")]
    # By name, since PyG's layers share no base class with torch's.
    owned = [(type(layer).__name__, value) for layer in module.modules() for value in layer.parameters(recurse=False)]
    norms = [(kind, value) for kind, value in owned if re.search(r"Norm(\dd)?$", kind) and value.requires_grad]
    return [value for kind, value in norms if kind == "LayerNorm"] or [value for _, value in norms]
