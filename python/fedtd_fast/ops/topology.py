"""Features of each node that depend on the graph alone. All are float32, and one call serves every client."""

from numbers import Real

import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops._extension import call, runs_cuda_sources
from fedtd_fast.ops.arrays import Array, as_kind
from fedtd_fast.ops.graphs import Graphs

DAMPING = 0.85
# Iterations grow as 1 / √(1 − damping).
MAX_DAMPING = 0.9999


def clustering(graphs: Graphs) -> Array:
    """[n]: the share of pairs of a node's neighbours that are linked, and 0 below two neighbours.

    >>> clustering(Graphs.from_edge_index([[0, 1, 2, 2], [1, 2, 0, 3]], num_nodes=4))
    array([1.        , 1.        , 0.33333334, 0.        ], dtype=float32)
    """
    _check(graphs)
    return as_kind(_clustering(graphs), graphs.kind)


def pagerank(graphs: Graphs, damping: float = DAMPING) -> Array:
    """[n]: PageRank as NetworkX defines it, summing to 1 on each client. Each value is right to one part in 10⁶."""
    _check(graphs)
    if not (isinstance(damping, Real) and 0 <= damping <= MAX_DAMPING):
        raise InputError(f"damping must be between 0 and {MAX_DAMPING}, not {damping!r}")
    return as_kind(_pagerank(graphs, damping), graphs.kind)


def neighbor_degree_std(graphs: Graphs) -> Array:
    """[n]: the population standard deviation of the degrees of a node's neighbours, and 0 without any."""
    _check(graphs)
    return as_kind(_run("neighbor_degree_std", graphs), graphs.kind)


def node_features(graphs: Graphs) -> Array:
    """[n, 5], FedTD's features: degree, clustering, degree centrality, PageRank and `neighbor_degree_std`."""
    _check(graphs)
    degree = graphs.degrees().float()
    centrality = degree / (graphs.ptr.diff() - 1).clamp(min=1)[graphs.graph_of_node()]
    columns = degree, _clustering(graphs), centrality, _pagerank(graphs, DAMPING), _run("neighbor_degree_std", graphs)
    return as_kind(torch.stack(columns, 1), graphs.kind)


def _check(graphs: object) -> None:
    if not isinstance(graphs, Graphs):
        raise InputError(f"expected Graphs, not {type(graphs).__name__}: make them with Graphs.from_edge_index")


def _clustering(graphs: Graphs) -> Tensor:
    return _run("clustering", graphs, graphs.offsets.new_zeros(graphs.num_nodes))


def _pagerank(graphs: Graphs, damping: float) -> Tensor:
    workspace = 2 * graphs.num_nodes if runs_cuda_sources(graphs.device) else 0
    return _run("pagerank", graphs, float(damping), graphs.offsets.new_empty(workspace, dtype=torch.float64))


def _run(kernel: str, graphs: Graphs, *arguments: object) -> Tensor:
    out = graphs.offsets.new_empty(graphs.num_nodes, dtype=torch.float32)
    call(kernel, graphs.offsets, graphs.neighbors, graphs.ptr, *arguments, out)
    return out
