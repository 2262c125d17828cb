"""Each kernel's answer by a slow, plain route: torch in float64, on tensors, with no checks."""

import itertools
import math
from collections.abc import Sequence

import torch

from fedtd_fast.ops import random
from fedtd_fast.ops.energy_reference import energy, perturbed_copies
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.objectives import Perturbation, round_key


def perturbation_energies(
    graphs: Graphs, x: torch.Tensor, weights: Sequence[torch.Tensor], copies: int = 1, *, seed: int = 0, **rates: float
) -> torch.Tensor:
    """Graph by graph, with a dense adjacency matrix, on the copies that the kernel draws."""
    w1, b1, w2, b2 = (part.double() for part in weights)

    def energies(features: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        adjacency = torch.eye(len(features), device=x.device).double().index_put_(tuple(edges), w1.new_ones(()))
        scale = adjacency.sum(1).rsqrt()
        adjacency *= scale[:, None] * scale
        return energy(adjacency @ (adjacency @ features.double() @ w1 + b1).relu() @ w2 + b2)

    features, edges, rows = Features.from_matrix(x), graphs.edge_index(), [w1.new_empty(0, 1 + copies)]
    for number, (first, last) in enumerate(itertools.pairwise(graphs.ptr.tolist())):
        graph = Graphs.from_edge_index(edges[:, (edges[0] >= first) & (edges[0] < last)] - first, last - first)
        own, key = features.take(torch.arange(first, last, device=x.device)), random.derive(round_key(seed, 0), number)
        views = [(x[first:last], graph.edge_index()), *perturbed_copies(graph, own, Perturbation(copies, **rates), key)]
        rows.append(torch.stack([energies(*view) for view in views], 1))
    return torch.cat(rows)


def clustering(graphs: Graphs) -> torch.Tensor:
    offsets, neighbors = graphs.offsets.tolist(), graphs.neighbors.tolist()
    around = [set(neighbors[offsets[v] : offsets[v + 1]]) for v in range(graphs.num_nodes)]
    closed = [sum(len(mine & around[u]) for u in mine) for mine in around]
    degree = graphs.degrees().double()
    return degree.new_tensor(closed) / (degree * (degree - 1)).clamp(min=1)


def pagerank(graphs: Graphs, damping: float = 0.85) -> torch.Tensor:
    """Power iteration. An isolated node spreads its rank evenly over its own graph."""
    source, target = graphs.edge_index()
    owner, degree = graphs.graph_of_node(), graphs.degrees().double()
    size = graphs.ptr.diff()[owner].double()
    rank = 1 / size
    for _ in range(math.ceil(math.log(1e-12, damping)) if damping else 0):
        pushed = torch.zeros_like(rank).index_add_(0, target, (rank / degree)[source])
        stranded = rank.new_zeros(graphs.num_graphs).index_add_(0, owner, rank * (degree == 0))
        rank = damping * (pushed + stranded[owner] / size) + (1 - damping) / size
    return rank


def neighbor_degree_std(graphs: Graphs) -> torch.Tensor:
    source, target = graphs.edge_index()
    degree = graphs.degrees().double()

    def mean_over_neighbors(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(degree).index_add_(0, source, values) / degree.clamp(min=1)

    mean = mean_over_neighbors(degree[target])
    return mean_over_neighbors((degree[target] - mean[source]) ** 2).sqrt()


def node_features(graphs: Graphs) -> torch.Tensor:
    degree = graphs.degrees().double()
    centrality = degree / (graphs.ptr.diff()[graphs.graph_of_node()] - 1).clamp(min=1)
    return torch.stack([degree, clustering(graphs), centrality, pagerank(graphs), neighbor_degree_std(graphs)], 1)


def pairwise_cosine(x: torch.Tensor) -> torch.Tensor:
    unit = torch.nn.functional.normalize(x.double(), dim=1, eps=1e-300)
    return unit @ unit.T


def virtual_degrees(z: torch.Tensor, homophily: torch.Tensor, tau: float) -> torch.Tensor:
    gap = (homophily.double()[:, None] - homophily.double()).abs().nan_to_num(0)
    return (pairwise_cosine(z) * (1 - gap) >= tau).fill_diagonal_(False).sum(1)


def dct2(x: torch.Tensor) -> torch.Tensor:
    """Two products with the matrix that defines the transform."""

    def basis(n: int) -> torch.Tensor:
        index = torch.arange(n, dtype=torch.float64, device=x.device)
        return torch.nn.functional.normalize(torch.cos(math.pi / n * index[:, None] * (index + 0.5)), dim=1)

    return basis(x.shape[-2]) @ x.double() @ basis(x.shape[-1]).T
