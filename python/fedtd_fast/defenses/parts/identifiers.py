"""Identifiers: who is accepted. Each returns a flag per client, and a higher score is more suspicious."""

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import threads
from fedtd_fast.defenses.parts.clusters import prim
from fedtd_fast.defenses.parts.numerics import ROUNDING, median, ratio, spread, unit_interval
from fedtd_fast.defenses.parts.pairwise import Pairwise


def keep_lowest(scores: Tensor, count: int) -> Tensor:
    """Top-k: the `count` lowest scores, and of equal ones the earliest."""
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, scores.argsort(stable=True)[: max(0, count)], True)


def below(scores: Tensor, threshold: float) -> Tensor:
    return scores < threshold


def near_median(scores: Tensor, deviations: float) -> Tensor:
    """Scores less than so many population standard deviations from the median, on either side."""
    return ratio((scores - median(scores)).abs(), spread(scores)) < deviations


def two_means(scores: Tensor) -> Tensor:
    """The lower group of the best split in two, which in one dimension is exact. Equal scores are all accepted."""
    ordered = scores.double().sort().values.cpu()
    if ordered[-1] - ordered[0] <= ROUNDING * ordered.abs().max():
        return torch.ones_like(scores, dtype=torch.bool)
    with threads.limited_to(1):
        lower_sums = (ordered - ordered.mean()).cumsum(0)[:-1]
    lower_sizes = torch.arange(1, len(ordered))
    between_groups = lower_sums.square() / (lower_sizes * lower_sizes.flip(0))
    return scores <= ordered[between_groups.argmax()].item()


def majority_cluster(distances: Tensor | Pairwise) -> Tensor:
    """HDBSCAN with min_cluster_size ⌊K/2⌋ + 1, min_samples 1 and a single cluster allowed, on K x K distances.

    That is the first single-linkage component to hold a majority. Links of equal length join at once.
    """
    rows = distances if isinstance(distances, Pairwise) else distances.cpu().numpy()
    order, links = prim(len(rows), rows.__getitem__)
    accepted = np.ones(len(order), dtype=bool)
    if len(links):
        # Each single-linkage component is a run in Prim's order, and a majority's run covers the middle.
        height = np.lib.stride_tricks.sliding_window_view(links, len(order) // 2).max(1).min()
        components = np.concatenate([[0], np.cumsum(links > height)])
        accepted[order] = components == components[len(order) // 2]
    return torch.from_numpy(accepted).to(distances.device)


def has_several_clusters(scores: Tensor, rng: np.random.Generator, references: int = 10) -> bool:
    """Whether the gap statistic (Tibshirani et al. 2001) chooses more than one cluster: gap(1) < gap(2) − sd(2)."""
    values = unit_interval(scores.double()).cpu()
    if len(values) < 3 or values.min() == 1:
        return False
    uniform = np.array([_log_dispersions(draw) for draw in torch.from_numpy(rng.random((references, len(values))))])
    gaps = uniform.mean(0) - _log_dispersions(values)
    return bool(gaps[0] < gaps[1] - uniform[:, 1].std() * np.sqrt(1 + 1 / references))


def _log_dispersions(values: Tensor) -> np.ndarray:
    """The logarithms of the sums of squares within one cluster and within two."""
    lower, points = two_means(values).numpy(), values.numpy()
    whole, low, high = (len(group) * group.var() for group in (points, points[lower], points[~lower]))
    return np.log(np.maximum([whole, low + high], np.finfo(float).tiny))
