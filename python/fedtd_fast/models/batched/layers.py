"""The layers of a user's module that change when it is batched: those that look across nodes, and the usual
convolutions, for speed. All others run their own code."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedtd_fast.models.batched.stacking import Stacking, Unbatchable
from fedtd_fast.ops.graph_layer import GraphLayer
from fedtd_fast.ops.segments import Segments

# (the pass, the layer, the method that is replaced, its arguments)
Replacement = Callable[..., Any]
AGGREGATIONS = {"add": "sum", "sum": "sum", "mean": "mean"}
GRAPH_NORMS = ("GraphNorm", "InstanceNorm", "PairNorm", "GraphSizeNorm", "MeanSubtractionNorm")


def swap(module: nn.Module, current: Callable[[], Stacking]) -> None:
    """For good: the module then runs only within a pass, which `current` gives."""

    def run(replacement: Replacement, layer: nn.Module, original: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(current(), layer, original, *args, **kwargs)

    for layer in module.modules():
        for method, replacement in _replacements(layer).items():
            original = getattr(layer, method)
            setattr(layer, method, functools.wraps(original)(functools.partial(run, replacement, layer, original)))


def _replacements(layer: nn.Module) -> dict[str, Replacement]:
    if isinstance(layer, _BatchNorm) and type(layer).forward is _BatchNorm.forward:
        return {"forward": _batch_norm}
    # A module cannot have PyG's layers without having imported them, which takes seconds.
    if not (pyg := sys.modules.get("torch_geometric.nn")):
        return {}
    if type(layer) is pyg.LayerNorm and layer.mode == "graph":
        return {"forward": _graph_layer_norm}
    if any(type(layer) is getattr(pyg, name) for name in GRAPH_NORMS):
        return {"forward": _by_client}
    if not isinstance(layer, pyg.MessagePassing):
        return {}
    found: dict[str, Replacement] = {"propagate": _passing, "edge_updater": _passing}
    found |= {"message": _on_edges, "edge_update": _on_edges}
    aggregation = AGGREGATIONS.get(layer.aggr) if isinstance(layer.aggr, str) else None
    if layer.flow != "source_to_target" or aggregation is None:
        return found
    if type(layer) is pyg.GCNConv and layer.add_self_loops and not layer.improved and aggregation == "sum":
        return found | {"forward": _gcn}
    if type(layer) is pyg.GINConv and aggregation == "sum":
        return found | {"forward": _gin}
    if type(layer) in (pyg.SAGEConv, pyg.GraphConv):
        return found | {"propagate": functools.partial(_aggregate, aggregation)}
    return found


def _passing(now: Stacking, layer: Any, original: Any, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        raise Unbatchable("passes messages over a sparse matrix, not an edge index")
    layer.present_edges = edge_index
    return original(edge_index, *args, **kwargs)


def _on_edges(now: Stacking, layer: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    with now.on_edges(layer.present_edges):
        return original(*args, **kwargs)


def _mixed(now: Stacking, x: Tensor, mix: Callable[[Tensor], Tensor]) -> Tensor:
    """Sparse features are mixed only after the layer's weights have made them narrow."""
    features = now.features_behind(x)
    return mix(x) if features is None else now.stand_in(features.mixed(mix))


def _gcn(now: Stacking, layer: Any, original: Any, x: Tensor, edge_index: Any, edge_weight: Any = None) -> Tensor:
    if edge_index is not now.edges.edge_index or edge_weight is not None:
        return original(x, edge_index, edge_weight)
    if layer.bias is None:
        return now.edges.normalised @ layer.lin(x)
    return GraphLayer(now.edges.normalised, now.group.nodes, now.group.numbers)(
        layer.lin(x), None, now.stacked(layer.bias)
    )


def _gin(now: Stacking, layer: Any, original: Any, x: Any, edge_index: Any, size: Any = None) -> Tensor:
    if edge_index is not now.edges.edge_index or not isinstance(x, Tensor):
        return original(x, edge_index, size)
    own_share = now.group.nodes.spread(1 + now.stacked(layer.eps))
    return layer.nn(_mixed(now, x, lambda values: torch.addcmul(now.edges.sum(values), own_share, values)))


def _aggregate(aggregation: str, now: Stacking, layer: Any, original: Any, edge_index: Any, **kwargs: Any) -> Tensor:
    if edge_index is not now.edges.edge_index or kwargs.get("edge_weight") is not None:
        return _passing(now, layer, original, edge_index, **kwargs)
    return _mixed(now, kwargs["x"][0], getattr(now.edges, aggregation))


def _own_rows(now: Stacking, values: Tensor) -> Segments:
    rows = now.rows_of(values)
    if values.dim() != 2 or not isinstance(rows, Segments):
        raise Unbatchable("normalises something other than a row per node")
    return rows


def _by_client(
    now: Stacking, layer: Any, original: Any, x: Tensor, batch: Any = None, *args: Any, **more: Any
) -> Tensor:
    """Given no `batch`, the layer would take all clients for one graph."""
    if batch is not None:
        return original(x, batch, *args, **more)
    sized = (
        "batch_size" in inspect.signature(original).parameters or "dim_size" in inspect.signature(original).parameters
    )
    return original(x, _own_rows(now, x).owner, *[len(now.group.rows)] * sized)


def _graph_layer_norm(
    now: Stacking, layer: Any, original: Any, x: Tensor, batch: Any = None, *args: Any, **more: Any
) -> Tensor:
    """Without `batch`, PyG adds ε to the deviation, and with it to the variance."""
    if batch is not None:
        return original(x, batch, *args, **more)
    rows = _own_rows(now, x)
    centred = x - rows.spread(rows.mean(x.mean(1, keepdim=True)))
    deviation = rows.mean(centred.square().mean(1, keepdim=True)).clamp(min=torch.finfo().tiny).sqrt()
    return now.affine(centred * rows.spread(1 / (deviation + layer.eps)), layer.weight, layer.bias)


def _batch_norm(now: Stacking, layer: Any, original: Any, input: Tensor) -> Tensor:
    """Over each client's own rows. As in the loop, a client of one node or graph uses its running statistics."""
    rows, tracks = _own_rows(now, input), layer.running_mean is not None
    if tracks and not layer.training:
        # Copies, since a later pass may move the statistics before this one's backward pass reads them.
        centred, variance = input - rows.spread(now.stacked(layer.running_mean)), now.stacked(layer.running_var).clone()
    elif tracks:
        centred, variance = _measured(now, layer, rows, input)
    else:
        centred = input - rows.spread(rows.mean(input))
        variance = rows.mean(centred.square())
    scale = (variance + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * now.stacked(layer.weight)
    return now.affine(centred * rows.spread(scale), None, layer.bias)


def _measured(now: Stacking, layer: Any, rows: Segments, values: Tensor) -> tuple[Tensor, Tensor]:
    """The centred values and each client's variance. It moves the running statistics."""
    running_mean, running_variance = now.stacked(layer.running_mean), now.stacked(layer.running_var)
    measures, counts = (now.group.rows.sizes > 1)[:, None], rows.sizes[:, None]
    mean = rows.mean(values).where(measures, running_mean)
    centred = values - rows.spread(mean)
    variance = rows.mean(centred.square()).where(measures, running_variance)
    with torch.no_grad():
        batches = now.stacked(layer.num_batches_tracked).add_(measures[:, 0])
        share = measures * (1 / batches.clamp(min=1)[:, None] if layer.momentum is None else layer.momentum)
        running_mean.lerp_(mean, share)
        running_variance.lerp_(variance * counts / (counts - 1).clamp(min=1), share)
    return centred, variance
