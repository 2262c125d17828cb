"""Summaries of values per node, with one row per client. A row is as long for any number of nodes.

A trigger is one small subgraph planted many times. Its nodes need not be extreme, but they are alike, so they crowd the
energies at one value and repeat one pattern of links.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedtd_fast import ops
from fedtd_fast.defenses.parts import numerics
from fedtd_fast.ops import Graphs, ragged

SLICES = 16
# A slice counts as half crowded when it has this share of the median slice's width.
NARROW = 0.2
# Honest graphs are full of leaves and paths, so a pattern counts fully only from this degree.
TELLING_DEGREE = 3
_PRIME, _MULTIPLIER = 2**31 - 1, 1_000_003


def crowding(values: Tensor, ptr: Tensor) -> Tensor:
    """Cuts each client's sorted values into `SLICES` equal parts. Each gets 1 if its values coincide, and nearly 0 if
    they are as far apart as in the median part."""
    widths = ragged.quantiles(values, ptr, SLICES + 1).diff()
    usual = numerics.median(widths.T)[:, None].clamp(min=numerics.ROUNDING)
    return 1 / (1 + (widths / (NARROW * usual)).square())


def skewness(rows: Tensor, ptr: Tensor) -> Tensor:
    """Of each column, and 0 for a constant one. It is damped by asinh, because one hub can make it huge."""

    def mean(values: Tensor) -> Tensor:
        return torch.segment_reduce(values, "sum", offsets=ptr, unsafe=True) / ptr.diff().clamp(min=1)[:, None]

    def of_column(column: Tensor) -> Tensor:
        centre = mean(column)
        offsets = column - centre[owners]
        variance = mean(offsets.square()) + numerics.ROUNDING * centre.square()
        return numerics.ratio(mean(offsets**3), variance**1.5)

    owners = ragged.owners(ptr, len(rows))
    return torch.cat([of_column(column.double()) for column in rows.split(1, 1)], 1).asinh().float()


def repeats(graph: Graphs, codes: Tensor) -> Tensor:
    """H·`codes`, where H[k, p] is the share of client k's nodes that repeat an earlier node's pattern p.

    A node's pattern is its degree, its clustering and the spread of its neighbours' degrees. Its hash picks a code.
    """
    degrees = graph.degrees().long()
    patterns = degrees
    for feature in (ops.clustering, ops.neighbor_degree_std):
        thousandths = (1000 * torch.as_tensor(feature(graph))).round().long()
        patterns = (patterns * _MULTIPLIER + thousandths) % _PRIME
    keys, order = ragged.stable_sort(graph.graph_of_node() * _PRIME + patterns)
    is_repeat = keys.diff(prepend=keys.new_full((1,), -1)) == 0
    weights = is_repeat * (degrees[order] / TELLING_DEGREE).clamp(max=1).square()
    starts = graph.ptr[:-1].long()
    totals = embedding_bag(patterns[order] % len(codes), codes, starts, mode="sum", per_sample_weights=weights)
    return totals / graph.ptr.diff().clamp(min=1)[:, None]
