"""A user's graph as one client of the simulator."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

# A node in several masks takes the last role.
MASKS = {"train_mask": Role.TRAIN, "val_mask": Role.VALIDATION, "test_mask": Role.CLEAN_TEST}


def unlabelled(graph: Any) -> ClientGraphs:
    """From the attributes `x` and `edge_index`, as a PyG `Data` has them."""
    features = Features.from_matrix(_attribute(graph, "x")).to("cpu")
    edges = Graphs.from_edge_index(_attribute(graph, "edge_index"), features.num_nodes).to("cpu")
    labels = torch.full((features.num_nodes,), UNLABELLED, dtype=torch.int32)
    return ClientGraphs(edges, features, labels, torch.zeros_like(labels, dtype=torch.uint8))


def for_training(blank: ClientGraphs, graph: Any, classes: int) -> ClientGraphs:
    """Adds `y` and the masks. As in the simulator, test nodes are left out."""
    nodes = blank.graph.num_nodes
    labels = _per_node(graph, "y", nodes)
    if labels.is_floating_point():
        raise InputError(f"the graph's y must hold class numbers, but is {labels.dtype}.")
    labels = labels.long().clamp(min=UNLABELLED)
    if (labels >= classes).any():
        raise InputError(f"the graph has the label {int(labels.max())}, but the model has {classes} classes.")
    roles = torch.full_like(blank.roles, Role.TRAIN if getattr(graph, "train_mask", None) is None else Role.UNUSED)
    for name, role in MASKS.items():
        if getattr(graph, name, None) is not None:
            roles[_per_node(graph, name, nodes).bool()] = role
    roles[(labels == UNLABELLED) & (roles != Role.CLEAN_TEST)] = Role.UNUSED
    return ClientGraphs(blank.graph, blank.features, labels.int(), roles).without_test()


def at_place(client: ClientGraphs, number: int) -> ClientGraphs:
    """Behind `number` clients without nodes, since a defense may find a client's graph by its number."""
    ptr = torch.cat([client.ptr.new_zeros(number), client.ptr])
    return replace(client, graph=replace(client.graph, ptr=ptr))


def _attribute(graph: Any, name: str) -> Any:
    if (value := getattr(graph, name, None)) is None:
        raise InputError(f"the graph has no {name}.")
    return value


def _per_node(graph: Any, name: str, nodes: int) -> Tensor:
    values = torch.as_tensor(_attribute(graph, name)).cpu()
    if values.shape not in ((nodes,), (nodes, 1)):
        raise InputError(f"the graph's {name} needs one value for each of {nodes} nodes, not {tuple(values.shape)}.")
    return values.flatten()
