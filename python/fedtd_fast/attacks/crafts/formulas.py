"""The mathematics of crafted updates. `references` are the updates that a crafted one should pass for.

They are read through `Updates`, in blocks, so sparse ones are never made dense all at once.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.updates import Updates

# ByzFL's line search: its evaluations, its first step, and how the step shrinks after the first failure.
EVALUATIONS, FIRST_STEP, SHRINKING = 20, 10.0, 0.8


def mean_of(references: Updates) -> Tensor:
    return references.weighted_sum(torch.full((len(references),), 1 / len(references), device=references.device))


def deviation_of(references: Updates, mean: Tensor) -> Tensor:
    """Each coordinate's standard deviation, with the count less one as the divisor. One update has none."""
    squares = torch.zeros_like(mean, dtype=torch.float64)
    for _, rows in references.row_blocks():
        squares += (rows - mean).double().square_().sum(0)
    return (squares / max(1, len(references) - 1)).sqrt().float()


def extremes_of(references: Updates) -> tuple[Tensor, Tensor]:
    """Each coordinate's least and greatest value."""
    lows, highs = zip(*(columns.aminmax(dim=0) for _, columns in references.column_blocks()), strict=True)
    return torch.cat(lows), torch.cat(highs)


def median_length(references: Updates) -> Tensor:
    """Of an even number of updates, the longer of the two in the middle."""
    return references.norms().sort().values[len(references) // 2]


def min_max_step(references: Updates, mean: Tensor, direction: Tensor) -> float:
    """The greatest γ for which mean + γ·direction is no farther from any reference than two of them are apart."""
    if not (length := float(direction.double().square().sum())):
        return 0.0
    squares, widest = references.norms().square(), 0.0
    for block in memory.blocks(len(references), 24 * len(references)):
        widest = max(widest, float((squares[block, None] + squares - 2 * references.gram(block)).max()))
    towards = references.dot(direction) - direction.double() @ mean.double()
    room = (widest - _squared_distances(references, mean)).clamp(min=0)
    return float((towards + (towards.square() + length * room).sqrt()).min()) / length


def min_sum_step(references: Updates, mean: Tensor, direction: Tensor) -> float:
    """The greatest γ for which the squared distances of mean + γ·direction to all references add up to no more than
    those of some reference do."""
    length = float(direction.double().square().sum())
    return (float(_squared_distances(references, mean).max()) / length) ** 0.5 if length else 0.0


def beyond_extremes(mean: Tensor, low: Tensor, high: Tensor, draws: Tensor) -> Tensor:
    """Fang et al. against the median: values past the extreme that opposes the mean, by at most a factor of two.

    `draws` is uniform from 0 to 1, with a row for each attacker.
    """
    extreme = low.where(mean > 0, high)
    return extreme.lerp(extreme * torch.where((extreme > 0) == (mean > 0), 0.5, 2.0), draws)


def beyond_deviations(mean: Tensor, deviation: Tensor, draws: Tensor) -> Tensor:
    """The same attack without the honest extremes: three to four deviations against the mean."""
    return mean - mean.sign() * (3 + draws) * deviation


def line_search(score: Callable[[float], float]) -> float:
    """The factor of highest score that ByzFL's search finds. Its step doubles until a trial fails, and then shrinks."""
    best, highest, step, expanding = 0.0, score(0.0), FIRST_STEP, True
    for _ in range(EVALUATIONS - 1):
        if gained := (value := score(best + step)) > highest:
            best, highest = best + step, value
        expanding &= gained
        step *= 2 if expanding else SHRINKING
    return best


def _squared_distances(references: Updates, point: Tensor) -> Tensor:
    squares = references.norms().square() - 2 * references.dot(point) + point.double().square().sum()
    return squares.clamp(min=0)
