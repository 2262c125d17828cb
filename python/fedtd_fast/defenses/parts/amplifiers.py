"""Amplifiers: from each client's vector to a score that is higher the more suspicious the client is."""

import torch
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.defenses.parts import numerics
from fedtd_fast.defenses.parts.pairwise import Pairwise
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.ops.order_statistics import column_distances, distance_sums, sorted_keys
from fedtd_fast.updates import Updates


@threads.limited_to(1)
def distances_between_rows(distances: Tensor) -> Tensor:
    """Takes each client's row of distances as a point, and gives the Euclidean distances between those."""
    points = distances - distances.mean(0)
    products = points @ points.T
    squares = products.diagonal().clone()
    products.mul_(-2).add_(squares).add_(squares[:, None])
    return products.masked_fill_(products <= numerics.ROUNDING * squares.max(), 0).sqrt_()


@threads.limited_to(1)
def _add_both_ways(totals: Tensor, rows: slice, tile: Tensor) -> None:
    totals[rows] += tile.sum(1)
    totals[rows.stop :] += tile[:, len(tile) :].sum(0)


def distance_sum(vectors: Vectors, power: int = 1) -> Tensor:
    """Σ_j (1 − cos(i, j))^power."""
    if vectors.fits_whole:
        return numerics.row_sums(vectors.cosine_distances().pow_(power))
    totals = torch.zeros_like(vectors.lengths)
    for rows in vectors.blocks():
        _add_both_ways(totals, rows, vectors.cosine_distances(rows, rows.start).pow_(power))
    return totals


def neighbor_distances(vectors: Vectors, neighbors: int) -> Tensor:
    """Krum's score: the sum of squared distances to so many nearest others."""
    squares_of = vectors.by_rows(vectors.squared_distances)
    # The bits of non-negative floats are in their order.
    ordered = (
        sorted_keys(squares_of(rows).contiguous().view(torch.int64)).view(torch.float64) for rows in vectors.blocks()
    )
    return torch.cat([numerics.row_sums(squares[:, : neighbors + 1]) for squares in ordered])


def nearest_peer(vectors: Vectors) -> Tensor:
    """The cosine to the most similar other client, and at least 0."""
    return torch.cat([vectors.peer_cosines(rows).amax(1) for rows in vectors.blocks()])


def median_reference(pairwise: Tensor | Pairwise) -> tuple[Tensor, Tensor]:
    """FL-Defender's: minus the cosine to the median point, and the points: the standardised rows' two components."""
    if isinstance(pairwise, Pairwise):
        points = pairwise.principal_components(standardize=True)
    else:
        points = numerics.principal_components(numerics.standardized(pairwise))
    centre = numerics.median(points)
    # The points are centred, so their median may be the origin but for rounding, and then has no direction.
    centre = centre * (centre.norm() > numerics.ROUNDING * points.abs().max())
    return -numerics.ratio((points * centre).sum(1), points.norm(dim=1) * centre.norm()), points


def peer_sums(vectors: Vectors) -> Tensor:
    """Multi-metrics' K x 3 sums over peers: squared cosine distance, L1 distance, and difference in length."""
    columns = [distance_sum(vectors, 2), l1_distance_sums(vectors.updates), distance_sums(vectors.lengths)]
    return torch.stack(columns, 1)


@threads.limited_to(1)
def whitened_lengths(features: Tensor) -> Tensor:
    """xᵀΣ⁻¹x for each row x, uncentred, with Σ the sample covariance. A singular Σ has its pseudo-inverse."""
    scaled = numerics.ratio(features, numerics.spread(features))
    centred = scaled - scaled.mean(0)
    covariance = centred.T @ centred / max(1, len(features) - 1)
    return (scaled @ torch.linalg.pinv(covariance, rtol=numerics.ROUNDING, hermitian=True) * scaled).sum(1)


def l1_distance_sums(updates: Updates) -> Tensor:
    """Σ_j ‖u_i − u_j‖₁ for each i."""
    total = torch.zeros(len(updates), dtype=torch.float64, device=updates.device)
    for _, block in updates.column_blocks():
        total += column_distances(block)
    return total


def recent_mean(state: dict[str, Tensor], clients: Tensor, scores: Tensor) -> Tensor:
    """Records these clients' scores in a `score_window`, and gives every client's mean over its own latest ones."""
    window, counts = state["recent_scores"], state["score_counts"]
    window[clients, counts[clients] % window.shape[1]] = scores.double()
    counts[clients] += 1
    return numerics.row_sums(window) / counts.clamp(1, window.shape[1])


def score_window(clients: int, length: int, device: torch.device) -> dict[str, Tensor]:
    """The state that `recent_mean` keeps."""
    memory.require(8 * clients * length, f"a window of {length:,} scores for each of {clients:,} clients")
    return {
        "recent_scores": torch.zeros(clients, length, dtype=torch.float64, device=device),
        "score_counts": torch.zeros(clients, dtype=torch.int64, device=device),
    }
