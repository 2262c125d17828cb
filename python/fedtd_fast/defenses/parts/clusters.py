"""General clusterings of clients, from SciPy and scikit-learn, with a defined answer for too few points."""

import numpy as np

RESTARTS = 10


def k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The centres, which are fewer than `count` if points coincide, and each point's nearest."""
    from scipy.cluster import vq

    points = points.astype(np.float64)
    centres = vq.kmeans(points, min(count, len(points)), RESTARTS, thresh=1e-12, seed=rng)[0]
    return centres, vq.vq(points, centres)[0]


def density_clusters(rows: np.ndarray, *, precomputed: bool = False) -> np.ndarray:
    """HDBSCAN's labels, with -1 for noise. A cluster needs a tenth of the points, and at least two."""
    from sklearn.cluster import HDBSCAN

    if len(rows) < 2:
        return np.full(len(rows), -1)
    metric = "precomputed" if precomputed else "euclidean"
    return HDBSCAN(max(2, len(rows) // 10), min_samples=1, metric=metric, copy=True).fit_predict(rows)
