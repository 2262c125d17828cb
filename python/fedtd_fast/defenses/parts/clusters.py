"""General clusterings of clients, from SciPy and scikit-learn, with a defined answer for too few points."""

from collections.abc import Callable

import numpy as np

RESTARTS = 10
# A sparse matrix has no link of length 0.
SHORTEST_LINK = 1e-100


def k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The centres, which are fewer than `count` if points coincide, and each point's nearest."""
    from scipy.cluster import vq

    points = points.astype(np.float64)
    centres = vq.kmeans(points, min(count, len(points)), RESTARTS, thresh=1e-12, seed=rng)[0]
    return centres, vq.vq(points, centres)[0]


def density_clusters(rows: np.ndarray, *, precomputed: bool = False) -> np.ndarray:
    """HDBSCAN's labels, with -1 for noise. A cluster needs a tenth of the points, and at least two."""
    from sklearn.cluster import HDBSCAN

    count = rows.shape[0]
    if count < 2:
        return np.full(count, -1)
    metric = "precomputed" if precomputed else "euclidean"
    return HDBSCAN(max(2, count // 10), min_samples=1, metric=metric, copy=True).fit_predict(rows)


def density_clusters_by_rows(count: int, distances: Callable[[int], np.ndarray]) -> np.ndarray:
    """The same from one row of distances at a time. Links of equal length may be cut in another order.

    HDBSCAN reads only the single-linkage hierarchy, which a chain of the points in Prim's order has too.
    """
    from scipy.sparse import csr_matrix

    order, links = prim(count, distances)
    chain = csr_matrix((links.clip(min=SHORTEST_LINK), (order[:-1], order[1:])), (count, count))
    return density_clusters(chain + chain.T, precomputed=True)


def prim(count: int, distances: Callable[[int], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The order in which a minimum spanning tree takes in the points, and the K − 1 links by which it does.

    It asks for each point's distances once.
    """
    order, links = np.zeros(count, dtype=np.int64), np.zeros(count - 1)
    nearest, floor = np.full(count, np.inf), np.full(count, -np.inf)
    for step in range(count - 1):
        floor[order[step]] = np.inf  # Quicker than a mask.
        np.maximum(np.minimum(nearest, distances(order[step]), out=nearest), floor, out=nearest)
        order[step + 1] = nearest.argmin()
        links[step] = nearest[order[step + 1]]
    return order, links
