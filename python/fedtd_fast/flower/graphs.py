"""A user's graph as one client of the simulator."""

from typing import Any

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs


def unlabelled(graph: Any) -> ClientGraphs:
    """From the attributes `x` and `edge_index`, as a PyG `Data` has them."""
    features = Features.from_matrix(_attribute(graph, "x")).to("cpu")
    edges = Graphs.from_edge_index(_attribute(graph, "edge_index"), features.num_nodes).to("cpu")
    labels = torch.full((features.num_nodes,), UNLABELLED, dtype=torch.int32)
    return ClientGraphs(edges, features, labels, torch.zeros_like(labels, dtype=torch.uint8))


def with_labels(blank: ClientGraphs, graph: Any, classes: int) -> ClientGraphs:
    """From `y`, `train_mask` and `val_mask`. No label outside those masks is kept, so that no test label leaks."""
    labels = _per_node(graph, "y", blank.graph.num_nodes)
    if labels.is_floating_point():
        raise InputError(f"the graph's y must hold class numbers, but is {labels.dtype}.")
    roles = torch.zeros_like(blank.roles)
    if getattr(graph, "val_mask", None) is not None:
        roles[_per_node(graph, "val_mask", len(roles)).bool()] = Role.VALIDATION
    if getattr(graph, "train_mask", None) is not None:
        roles[_per_node(graph, "train_mask", len(roles)).bool()] = Role.TRAIN
    elif getattr(graph, "test_mask", None) is not None:
        raise InputError("the graph has a test_mask, so it needs a train_mask too.")
    else:
        roles[roles == Role.UNUSED] = Role.TRAIN
    labels = labels.long()
    roles[labels < 0] = Role.UNUSED
    labels = labels.masked_fill(roles == Role.UNUSED, UNLABELLED)
    if (labels >= classes).any():
        raise InputError(f"the graph has the label {int(labels.max())}, but the model has {classes} classes.")
    return ClientGraphs(blank.graph, blank.features, labels.int(), roles)


def _attribute(graph: Any, name: str) -> Any:
    if (value := getattr(graph, name, None)) is None:
        raise InputError(f"the graph has no {name}.")
    return value


def _per_node(graph: Any, name: str, nodes: int) -> Tensor:
    values = torch.as_tensor(_attribute(graph, name)).cpu()
    if values.shape not in ((nodes,), (nodes, 1)):
        raise InputError(f"the graph's {name} needs one value for each of {nodes} nodes, not {tuple(values.shape)}.")
    return values.flatten()
