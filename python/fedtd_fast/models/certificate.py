"""Which labels new edges could give a node under `NeighbourVotes`, by carrying bounds through the hops.

Let every node gain up to k neighbours, whose votes are anything. If a node's d old neighbours give class c between
L(c) and U(c) votes, then with j new ones, its score of a less its score of b is at least

    own(a) − own(b) + trust · (L(a) − U(b) − j) / (d + j + abstentions).

As U(b) ≤ d, that falls as j grows, so j = k is the worst. It is then low(a) − high(b), with the two as below. Those
differences bound the node's own vote in the next hop, and in the end its label. The cost is two predictions' votes.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from fedtd_fast.ops.graphs import Graphs

# Predictions are made in float32. Each bound is widened by this share of the scores' size, to cover their rounding.
ROUNDING = 1e-4
# A sum of votes can also lose this share of itself with each of its terms, which counts at a hub.
SUMMING = 2.0**-23


def score_bounds(
    graph: Graphs,
    own: tuple[Tensor, Tensor],
    *,
    trust: float,
    hops: int,
    edges: int,
    abstentions: int,
    sharpness: float,
) -> tuple[Tensor, Tensor]:
    """`low` and `high`, such that a node's score of a exceeds that of b by at least low(a) − high(b).

    `own` holds the least and the most that its own scores can be.
    """
    # A node whose scores could overflow in float32 may cast no vote, whatever they say in float64.
    least_own, most_own = (part.double().where((2 * sharpness * part).isfinite(), torch.nan) for part in own)
    degrees = graph.degrees()[:, None].double()
    share = trust / (degrees + edges + abstentions)
    slack = ROUNDING * (1 + trust + least_own.abs().amax(1, keepdim=True)) + SUMMING * trust * (degrees + edges)
    low, high = least_own - slack, most_own + slack
    for _ in range(hops):
        # A node whose logits overflowed may cast any vote, or none.
        least = _vote(sharpness * low, sharpness * high).nan_to_num(0)
        most = _vote(sharpness * high, sharpness * low).nan_to_num(1)
        low = least_own - slack + share * _sums(graph, least)
        high = most_own + slack + share * (_sums(graph, most) + edges)
    return low, high


def _vote(mine: Tensor, rivals: Tensor) -> Tensor:
    """For each class, the softmax of its value in `mine` against the others' in `rivals`."""
    top = rivals.amax(1, keepdim=True)
    weights = (rivals - top).exp()
    # Summed from both ends, since taking a class's own weight from the total would cancel the others' away.
    before, after = (pad(ordered[:, :-1].cumsum(1), (1, 0)) for ordered in (weights, weights.flip(1)))
    return 1 / (1 + (before + after.flip(1)) * (top - mine).exp())


def _sums(graph: Graphs, votes: Tensor) -> Tensor:
    return embedding_bag(graph.neighbors, votes, graph.offsets, mode="sum", include_last_offset=True)
