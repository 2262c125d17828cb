"""Says in words how far an order of methods can be trusted."""

import itertools
from collections.abc import Mapping

from fedtd_fast.report import doubts
from fedtd_fast.report.estimates import Metric, paired

WORSE = "worse than no defense"
# A loss of accuracy is pointed out from so many points.
NOTABLE_LOSS = 1.0
Scores = Mapping[int, float]


def certainty(ordered: Mapping[str, Scores], metric: Metric) -> str:
    """`ordered` holds each method's scores by seed, the best first."""
    if len(ordered) < 2:
        return ""

    def is_ahead(method: str, other: str) -> bool:
        lead = paired(ordered[method], ordered[other])
        return lead is not None and metric.sign * lead.direction > 0

    first, *others = ordered
    if len(ordered[first]) < 2:
        return "One seed gives no interval, so the order may be chance."
    test = "by the 95% interval of the paired difference"
    if close := [other for other in others if not is_ahead(first, other)]:
        seeds = ordered[first].keys() & ordered[close[0]].keys()
        wins = sum(metric.sign * (ordered[first][seed] - ordered[close[0]][seed]) > 0 for seed in seeds)
        return (
            f"First place is uncertain: {test}, {first} is not shown to be better than {doubts.some(close)}. It beat "
            f"{close[0]} in {wins} of {len(seeds)} seeds."
        )
    if swaps := [f"{upper} and {lower}" for upper, lower in itertools.pairwise(others) if not is_ahead(upper, lower)]:
        return (
            f"First place is firm: {test}, {first} is better than each of the others. Below it, other seeds could swap "
            f"{doubts.some(swaps)}."
        )
    return f"The order is firm: {test}, each is better than the next."
