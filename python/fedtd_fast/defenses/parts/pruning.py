"""CrowdGuard's iterative pruning, and its vote."""

import warnings

import numpy as np

SIGNIFICANCE = 0.01
WHISKERS = 5.5
SIGMAS = 3


def prune(rows: np.ndarray, most: int) -> np.ndarray:
    """Flags outlying rows, at most `most`, cutting at the widest gap of their first component while an alarm rings."""
    pruned = np.zeros(len(rows), dtype=bool)
    while len(left := np.flatnonzero(~pruned)) > 1:
        points = _first_component(np.vstack([rows[left], np.median(rows[left], 0)]))
        ordered = np.sort(points)
        lower = points <= ordered[np.diff(ordered).argmax()]
        cut = left[lower[:-1] != lower[-1]]
        if not len(cut) or pruned.sum() + len(cut) > most or not _alarming(points):
            break
        pruned[cut] = True
    return pruned


def stacked_vote(votes: np.ndarray) -> np.ndarray:
    """Splits the validators' rows of flags in two by single linkage, and returns the larger part's commonest row."""
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import pdist

    if len(votes) > 1:
        root = hierarchy.to_tree(hierarchy.linkage(pdist(votes, "hamming"), "single"))
        votes = votes[sorted(max(root.left, root.right, key=lambda part: part.count).pre_order())]
    return votes[(votes[:, None] == votes).all(2).sum(1).argmax()]


def _first_component(rows: np.ndarray) -> np.ndarray:
    """Of the standardised columns, and signed as scikit-learn signs it."""
    varying = rows[:, np.ptp(rows, 0) > 0]
    if not varying.size:
        return np.zeros(len(rows))
    centred = varying - varying.mean(0)
    scaled = centred / centred.std(0)
    axis = np.linalg.svd(scaled, full_matrices=False)[2][0]
    return scaled @ axis * np.sign(axis[np.abs(axis).argmax()])


def _alarming(points: np.ndarray) -> bool:
    from scipy import stats

    low, middle, high = np.quantile(points, [0.25, 0.5, 0.75])
    if max(low - points.min(), points.max() - high) > WHISKERS * (high - low):
        return True
    if np.abs(points - points.mean()).max() >= SIGMAS * points.std():
        return True
    above, below = points[points >= middle] - middle, middle - points[points < middle]
    if not len(below):
        return False
    with warnings.catch_warnings():
        # Too few or equal values give a p of NaN, which is no alarm.
        warnings.simplefilter("ignore", RuntimeWarning)
        return any(test(above, below).pvalue < SIGNIFICANCE for test in (stats.ttest_ind, stats.levene, stats.ks_2samp))
