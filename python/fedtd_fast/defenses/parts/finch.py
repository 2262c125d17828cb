"""FINCH (Sarfraz et al., CVPR 2019): clusters are the components of the graph that joins each point to its nearest."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import memory


def nearest_by_cosine(points: Tensor, count: int) -> Tensor:
    """n x min(count, n - 1): each row's nearest other rows, found a tile at a time."""
    units = functional.normalize(points, dim=1)
    nearest = torch.empty(len(units), max(0, min(count, len(units) - 1)), dtype=torch.long, device=units.device)
    for block in memory.blocks(len(units), 8 * len(units)):
        cosines = units[block] @ units.T
        cosines.diagonal(block.start).fill_(-torch.inf)
        nearest[block] = cosines.topk(nearest.shape[1]).indices
    return nearest


def first_partition(points: Tensor) -> Tensor:
    """Each row's cluster, numbered from 0."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nearest = nearest_by_cosine(points.double(), 1).flatten().cpu().numpy()
    links = coo_array((np.ones(len(nearest)), (np.arange(len(nearest)), nearest)), shape=(len(points), len(points)))
    return torch.from_numpy(connected_components(links, directed=False)[1]).long().to(points.device)


def coarsest_partition(points: Tensor) -> Tensor:
    """Clusters the clusters' means again and again, and stops before everything would merge into one."""
    labels = first_partition(points)
    while (merged := first_partition(means(points, labels))).any():
        labels = merged[labels]
    return labels


def means(points: Tensor, labels: Tensor) -> Tensor:
    """One row per cluster."""
    sizes = labels.bincount()
    return points.new_zeros(len(sizes), points.shape[1]).index_add_(0, labels, points) / sizes[:, None]
