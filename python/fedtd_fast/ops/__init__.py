"""One checked function per kernel. Each takes torch, NumPy or CuPy arrays and returns the same kind."""

from fedtd_fast.ops import reference
from fedtd_fast.ops.dct import dct2
from fedtd_fast.ops.energies import perturbation_energies
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.similarity import pairwise_cosine, virtual_degrees
from fedtd_fast.ops.topology import clustering, neighbor_degree_std, node_features, pagerank

__all__ = [
    "Graphs",
    "clustering",
    "dct2",
    "neighbor_degree_std",
    "node_features",
    "pagerank",
    "pairwise_cosine",
    "perturbation_energies",
    "reference",
    "virtual_degrees",
]
