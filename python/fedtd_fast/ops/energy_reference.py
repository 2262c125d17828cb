"""Perturbed copies and energy losses for one client in plain torch: the torch trainer's, and the kernels' reference."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedtd_fast.ops import random
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.perturbation import Perturbation

# The sub-streams of csrc/common/network/perturb.h.
_DROPPED_EDGES, _ADDED_SOURCES, _ADDED_TARGETS, _FEATURES = range(4)
_COPIES = 0


def perturbed_copies(
    graph: Graphs, features: Features, how: Perturbation, key: int, member_ptr: Tensor | None = None
) -> list[tuple[Tensor, Tensor]]:
    """Each copy's dense features and edge index. `key` is the client's; `member_ptr` cuts it into whole graphs."""
    added = int(how.edge_add * max(len(graph.neighbors) // 2, graph.num_nodes))
    return [
        (
            thinned(features, random.derive(key, _COPIES, copy, _FEATURES), how.feature_drop),
            _rewired(graph, random.derive(key, _COPIES, copy), how.edge_drop, added, member_ptr),
        )
        for copy in range(how.copies)
    ]


def calibration_edges(graph: Graphs, key: int, member_ptr: Tensor | None = None) -> Tensor:
    """FedTGE's perturbed graph: no real edges, and as many random pairs per node as the mean degree, rounded down."""
    return _rewired(graph, key, 1.0, len(graph.neighbors) // max(1, graph.num_nodes) * graph.num_nodes, member_ptr)


def thinned(features: Features, key: int, rate: float) -> Tensor:
    """The dense matrix with a share `rate` of its entries zeroed."""

    def thin(values: Tensor, stream: int) -> Tensor:
        kept = random.survives(random.derive(key, stream), np.arange(values.numel()), rate)
        return values * torch.from_numpy(kept).to(values.device).view(values.shape)

    return replace(features, values=thin(features.values, 0), dense=thin(features.dense, 1)).to_dense()


def _rewired(graph: Graphs, key: int, drop: float, added: int, member_ptr: Tensor | None) -> Tensor:
    count, edges = graph.num_nodes, graph.edge_index().cpu().numpy()
    kept = random.survives(random.derive(key, _DROPPED_EDGES), edges.min(0) * count + edges.max(0), drop)
    sources = random.below(random.derive(key, _ADDED_SOURCES), np.arange(added), count)
    bounds = np.array([0, count]) if member_ptr is None else member_ptr.cpu().numpy()
    member = bounds.searchsorted(sources, "right") - 1
    places = random.below(random.derive(key, _ADDED_TARGETS), np.arange(added), np.diff(bounds)[member])
    ends = [sources, bounds[member] + places]
    return Graphs.from_edge_index(np.hstack([edges[:, kept], ends]), count).edge_index().to(graph.device)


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
