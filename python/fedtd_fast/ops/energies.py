"""FedTD's energies for all clients at once: on their own graphs, and on perturbed copies of them."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops.arrays import Array, as_kind, as_tensor, kind_of
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.fused.kernels import FusedNetwork, Jobs
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import Perturbation


def perturbation_energies(
    g: Graphs,
    x: Array,
    weights: Sequence[Array],
    copies: int = 1,
    *,
    edge_drop: float = 0.2,
    edge_add: float = 0.2,
    feature_drop: float = 0.2,
    seed: int = 0,
) -> Array:
    """Each node's energy, -log Σ exp(logits), under a two-layer GCN: [n, 1 + copies].

    Column 0 is on the client's own graph. Each further column is on a copy that has lost a share `edge_drop` of its
    edges and `feature_drop` of its non-zero features, and gained `edge_add` x max(edges, nodes) random pairs.
    `x` is [n, F], dense or a SciPy sparse matrix. `weights` is (W₁ [F, H], b₁ [H], W₂ [H, C], b₂ [C]).

    >>> g = Graphs.from_edge_index([[0], [1]], num_nodes=2)
    >>> perturbation_energies(g, [[1.0], [3.0]], ([[1.0]], [0.0], [[1.0]], [0.0]), copies=0).round(3).tolist()
    [[-2.0], [-2.0]]
    """
    if not (isinstance(seed, Integral) and 0 <= seed < 2**63):
        raise InputError(f"seed must be a whole number from 0 to 2⁶³ − 1, but got {seed!r}.")
    how = Perturbation(copies, edge_drop, edge_add, feature_drop)
    network, model = _gcn(weights)
    features = Features.from_matrix(x if hasattr(x, "tocsr") else as_tensor(x, "x"))
    if not g.device == features.dense.device == model.device:
        raise InputError("perturbation_energies needs the graph, x and the weights on one device.")
    jobs = Jobs(Batch(g, features), torch.arange(g.num_graphs, device=g.device), model[None], int(seed))
    energies = FusedNetwork(network).predict(jobs, energies=how).energies
    assert energies is not None
    return as_kind(energies, kind_of(x))


def _gcn(weights: Sequence[Array]) -> tuple[Network, Tensor]:
    parts = [as_tensor(part, "weights").float() for part in weights]
    shapes = [tuple(part.shape) for part in parts]
    if [len(shape) for shape in shapes] != [2, 1, 2, 1] or (shapes[1], shapes[2]) != (
        shapes[0][1:],
        shapes[1] + shapes[3],
    ):
        raise InputError(f"weights must have the shapes [F, H], [H], [H, C] and [C], not {shapes}.")
    model = torch.cat([parts[0].flatten(), parts[1], parts[2].T.flatten(), parts[3]])
    if not model.isfinite().all():
        raise InputError("weights: found NaN or infinity.")
    return Network("gcn", shapes[0][0], shapes[1][0], shapes[3][0]), model
