"""Perturbed copies and energy losses in plain torch and NumPy: the torch trainers', and the kernels' reference."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedtd_fast.ops import ragged, random
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.perturbation import Perturbation

# The sub-streams of csrc/common/network/perturb.h.
_DROPPED_EDGES, _ADDED_SOURCES, _ADDED_TARGETS, _FEATURES = range(4)
_COPIES = 0

Keys = NDArray[np.uint64]


def client_keys(key: int, numbers: Tensor) -> Keys:
    return np.array([random.derive(key, number) for number in numbers.tolist()], np.uint64)


def perturbed_copy(
    graph: Graphs, features: Features, how: Perturbation, keys: Keys, copy: int, member_ptr: Tensor | None = None
) -> tuple[Features, Graphs]:
    """Of all the clients in `graph`, each with its own key. `member_ptr` cuts them into whole graphs."""
    keys, (nodes, neighbors) = random.derive(keys, _COPIES, copy), _sizes(graph)
    added = (how.edge_add * np.maximum(neighbors // 2, nodes)).astype(np.int64)
    return (
        _thinned(features, graph.ptr, random.derive(keys, _FEATURES), how.feature_drop),
        _rewired(graph, keys, how.edge_drop, added, member_ptr),
    )


def perturbed_copies(
    graph: Graphs, features: Features, how: Perturbation, key: int, member_ptr: Tensor | None = None
) -> list[tuple[Tensor, Tensor]]:
    """For one client and its key: each copy's dense features and edge index."""
    keys = np.array([key], np.uint64)
    copies = (perturbed_copy(graph, features, how, keys, copy, member_ptr) for copy in range(how.copies))
    return [(thin.to_dense(), rewired.edge_index()) for thin, rewired in copies]


def calibration_edges(graph: Graphs, key: int | Keys, member_ptr: Tensor | None = None) -> Tensor:
    """FedTGE's perturbed graph: no real edges, and as many random pairs per node as the mean degree, rounded down."""
    keys, (nodes, neighbors) = np.array(key, np.uint64, ndmin=1), _sizes(graph)
    return _rewired(graph, keys, 1.0, neighbors // np.maximum(1, nodes) * nodes, member_ptr).edge_index()


def _sizes(graph: Graphs) -> NDArray[np.int64]:
    """Each client's nodes, and its edges counted from both ends."""
    return torch.stack([graph.ptr, graph.offsets[graph.ptr]]).diff().long().cpu().numpy()


def _places(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, ... within each of these runs."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _thinned(features: Features, ptr: Tensor, keys: Keys, rate: float) -> Features:
    """With a share `rate` of the entries zeroed."""

    def thin(values: Tensor, stream: int, counts: Tensor) -> Tensor:
        each = counts.long().cpu().numpy()
        kept = random.survives(np.repeat(random.derive(keys, stream), each), _places(each), rate)
        return values * torch.from_numpy(kept).to(values.device).view(values.shape)

    dense_entries = torch.searchsorted(features.dense_nodes, ptr).diff() * features.width
    values = thin(features.values, 0, features.offsets[ptr].diff())
    return replace(features, values=values, dense=thin(features.dense, 1, dense_entries))


def _rewired(graph: Graphs, keys: Keys, drop: float, added: NDArray[np.int64], member_ptr: Tensor | None) -> Graphs:
    ptr, edges, (nodes, neighbors) = graph.ptr.long().cpu().numpy(), graph.edge_index().cpu().numpy(), _sizes(graph)
    client = np.repeat(np.arange(len(keys)), neighbors)
    local = edges - ptr[client]
    kept = random.survives(
        random.derive(keys, _DROPPED_EDGES)[client], local.min(0) * nodes[client] + local.max(0), drop
    )

    client, places = np.repeat(np.arange(len(keys)), added), _places(added)
    sources = ptr[client] + random.below(random.derive(keys, _ADDED_SOURCES)[client], places, nodes[client])
    bounds = ptr if member_ptr is None else member_ptr.cpu().numpy()
    member = bounds.searchsorted(sources, "right") - 1
    targets = bounds[member] + random.below(
        random.derive(keys, _ADDED_TARGETS)[client], places, np.diff(bounds)[member]
    )
    pairs = torch.from_numpy(np.hstack([edges[:, kept], [sources, targets]]))
    return Graphs.from_edge_index(pairs, graph.num_nodes, torch.from_numpy(ptr)).to(graph.device)


def part_of(features: Features, graph: Graphs, member_ptr: Tensor, members: Tensor) -> tuple[Features, Tensor]:
    """The features and the edge index of some whole graphs, end to end."""
    nodes = ragged.gather(member_ptr, members)[0]
    entries, offsets = ragged.gather(graph.offsets, nodes)
    sources = ragged.owners(offsets)
    return features.take(nodes), torch.stack([sources, graph.neighbors[entries] + sources - nodes[sources]])


def energy(logits: Tensor) -> Tensor:
    return -logits.logsumexp(1)


def shift_score(clean: Tensor, perturbed: Tensor, softening: float, *, bracketed: bool = True) -> Tensor:
    """(E - M)/E from the two energies, or without the brackets, as in FedTGE's code, p - q/p with p = -E, q = -M."""
    inverse = clean / (clean * clean + softening)
    return (clean - perturbed) * inverse if bracketed else -clean - perturbed * inverse


def score_loss(score: Tensor, x: Tensor, units: Tensor | float = 1.0) -> Tensor:
    """The mean over nodes of ‖∂ΣS/∂x‖² + ½S². `units` scales the slope along each feature."""
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return ((slope * units).square().sum() + score.square().sum() / 2) / max(1, len(score))
