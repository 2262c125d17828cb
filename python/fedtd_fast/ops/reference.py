"""Each kernel's answer by a slow, plain route: torch in float64, on tensors, with no checks."""

import math

import torch

from fedtd_fast.ops.graphs import Graphs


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
