"""CrowdGuard's iterative pruning, and its vote."""

import warnings

import numpy as np

SIGNIFICANCE = 0.01
WHISKERS = 5.5
SIGMAS = 3


def prune(rows: np.ndarray, most: int) -> np.ndarray:
    """Flags outlying rows, at most `most`, cutting at the widest gap of their first component while an alarm rings."""
    pruned = np.zeros(len(rows), dtype=bool)
    columns = np.ascontiguousarray(rows.T)  # There are few, and NumPy reduces along a long axis much faster.
    order = columns.argsort(1)
    ascending = np.take_along_axis(columns, order, 1)
    while len(left := np.flatnonzero(~pruned)) > 1:
        in_order = ascending[~pruned.take(order)].reshape(-1, len(left))
        medians = (in_order[:, (len(left) - 1) // 2] + in_order[:, len(left) // 2]) / 2
        points = _first_component(np.column_stack([columns.take(left, 1), medians]))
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


def _middles(values: np.ndarray) -> np.ndarray:
    """Medians along the last axis. A vectorised sort is quicker than `np.median`'s selection."""
    ordered, count = np.sort(values), values.shape[-1]
    return (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2


def _first_component(columns: np.ndarray) -> np.ndarray:
    """Of the standardised columns, given as rows, and signed as scikit-learn signs it."""
    varying = columns[np.ptp(columns, 1) > 0]
    if not varying.size:
        return np.zeros(columns.shape[1])
    centred = varying - varying.mean(1, keepdims=True)
    scaled = centred / centred.std(1, keepdims=True)
    if len(scaled) < scaled.shape[1]:
        axis = np.linalg.eigh(scaled @ scaled.T)[1][:, -1]
    else:
        axis = np.linalg.svd(scaled.T, full_matrices=False)[2][0]
    return axis @ scaled * np.sign(axis[np.abs(axis).argmax()])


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
    # Levene's test of two groups is the t-test of their distances from their medians.
    if _means_differ(above, below) or _means_differ(*(np.abs(side - _middles(side)) for side in (above, below))):
        return True
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return bool(stats.ks_2samp(above, below).pvalue < SIGNIFICANCE)


def _means_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Student's t-test. SciPy's takes many times as long to read its arguments, and this runs thousands of times."""
    from scipy.special import stdtr

    freedom = len(first) + len(second) - 2
    # Too few or equal values give a p of NaN, which is no alarm.
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = (len(first) * first.var() + len(second) * second.var()) / freedom
        t = (first.mean() - second.mean()) / np.sqrt(variance * (1 / len(first) + 1 / len(second)))
    return bool(2 * stdtr(freedom, -abs(t)) < SIGNIFICANCE)
