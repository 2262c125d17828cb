"""Two thin factors for a client's dense rows. An attacker's triggers come from one generator, and span little."""

import torch
from torch import Tensor

from fedtd_fast import threads

# How far the product may be from the rows, once each feature has length 1: Adam steps as far on a faint feature.
TOLERANCE = 1e-5
# With fewer rows or values, looking for factors costs more than they save. With more, it takes too much memory.
FEWEST_ROWS, FEWEST_VALUES, MOST_VALUES = 32, 2**16, 2**25
MOST_RANK = 96
# A sketch finds the span well only with some directions to spare.
SPARE = 16


def factors_of(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """L and R with rows ≈ L·Rᵀ, if products with them take at most half the work. A column of zeros stays zero."""
    count, width = rows.shape
    most = min(MOST_RANK, count * width // (2 * (count + width)))
    if count < FEWEST_ROWS or not FEWEST_VALUES <= rows.numel() <= MOST_VALUES or not most:
        return None
    with threads.limited_to(1):
        (used,) = rows.any(0).nonzero(as_tuple=True)
        scaled = rows[:, used].double()
        lengths = scaled.square().sum(0).sqrt()
        scaled /= lengths
        # If one row more than the rank allows is already independent, the search is bound to fail.
        some = scaled[torch.arange(most + 1) * count // (most + 1)]
        margin = TOLERANCE**2 * len(used) * torch.eye(most + 1, dtype=torch.float64)
        if not torch.linalg.cholesky_ex(some @ some.T - margin).info:
            return None
        sketch = scaled @ torch.randn(len(used), most + SPARE, generator=torch.Generator().manual_seed(0)).double()
        span = torch.linalg.qr(sketch).Q
        inside = span.T @ scaled
        squares, turn = (part.flip(-1) for part in torch.linalg.eigh(inside @ inside.T))
        rank = 1 + int((len(used) - squares.cumsum(0) > TOLERANCE**2 * len(used)).sum())
        if rank > most:
            return None
        turn = turn[:, :rank]
        right = rows.new_zeros(width, rank).index_copy_(0, used, (inside.T @ turn * lengths[:, None]).float())
        return ((span @ turn).float(), right) if right.isfinite().all() else None
