"""FINCH (Sarfraz et al., CVPR 2019): clusters are the components of the graph that joins each point to its nearest."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedtd_fast import memory, threads


def nearest_by_cosine(points: Tensor, count: int) -> Tensor:
    """n x min(count, n - 1): each row's nearest other rows, found a tile at a time. Leading axes are a batch."""
    units, size = functional.normalize(points, dim=-1), points.shape[-2]
    nearest = units.new_empty(*units.shape[:-1], max(0, min(count, size - 1)), dtype=torch.long)
    for block in memory.blocks(size, 8 * units.shape[:-1].numel()):
        cosines = units[..., block, :] @ units.mT
        cosines.diagonal(block.start, -2, -1).fill_(-torch.inf)
        nearest[..., block, :] = cosines.topk(nearest.shape[-1]).indices
    return nearest


def first_partition(points: Tensor) -> Tensor:
    """Each row's cluster, numbered from 0 in the order of their first rows."""
    with threads.single_threaded_numpy():
        return torch.from_numpy(_clusters(points.double().cpu().numpy())).to(points.device)


def coarsest_partition(points: Tensor) -> Tensor:
    """Clusters the clusters' means again and again, and stops before everything would merge into one."""
    rows = points.double().cpu().numpy()
    with threads.single_threaded_numpy():
        labels = _clusters(rows)
        while labels.any():
            # Sums serve as well as means under the cosine.
            sums = np.zeros((labels.max() + 1, rows.shape[1]))
            np.add.at(sums, labels, rows)
            if not (merged := _clusters(sums)).any():
                break
            labels = merged[labels]
    return torch.from_numpy(labels).to(points.device)


def _clusters(points: NDArray[np.float64]) -> NDArray[np.int64]:
    """In NumPy, whose calls cost far less than torch's on the few rows that a class usually has."""
    units = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    following = np.empty(len(units), np.int64)
    for block in memory.blocks(len(units), 8 * len(units)):
        cosines = units[block] @ units.T
        np.fill_diagonal(cosines[:, block], -np.inf)
        following[block] = cosines.argmax(1)
    # Each component has one cycle. Doubling the steps brings every row there, and finds the cycle's lowest row.
    lowest = np.arange(len(units))
    for _ in range(len(units).bit_length()):
        lowest, following = np.minimum(lowest, lowest[following]), following[following]
    _, first_rows, labels = np.unique(lowest[following], return_index=True, return_inverse=True)
    return first_rows.argsort().argsort()[labels]


def means(points: Tensor, labels: Tensor) -> Tensor:
    """One row per cluster."""
    sizes = labels.bincount()
    return points.new_zeros(len(sizes), points.shape[1]).index_add_(0, labels, points) / sizes[:, None]
