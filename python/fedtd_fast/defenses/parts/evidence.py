"""fedtd-guard's detectors, and the evidence that they add up over rounds. A client is left out at 1."""

import math

import torch
from torch import Tensor

from fedtd_fast.defenses.parts import numerics
from fedtd_fast.defenses.parts.claims import shared_patterns

# A quiet round takes off the first. The second is then 25 quiet rounds from a pardon.
FORGIVEN, MOST = 0.2, 6.0
# Likeness to a partner counts from this far above what is usual.
LEEWAY = 0.1
# This much likeness above what is usual convicts in one round: to any partner, and to a known pattern.
CONVICTING, CONVICTING_IF_KNOWN = 0.18, 0.15
# Chance likeness falls with the root of the number of features.
CHANCE = 1.5
# With fewer nodes of a class, a client cannot tell what its features are, unless it has few nodes at all.
ENOUGH_NODES = 10
# Length counts from this many times the median, and twice as much convicts in one round.
USUAL_LENGTH = 3


def of_length(norms: Tensor, bound: Tensor, sizes: Tensor) -> Tensor:
    """A client with more data touches more weights, so it may send more."""
    allowed = USUAL_LENGTH * bound * (sizes / numerics.median(sizes.double()).clamp(min=1)).clamp(min=1).sqrt()
    return numerics.ratio(norms, allowed).log2().float()


def of_patterns(claims: Tensor, shares: Tensor, sizes: Tensor, before: Tensor) -> Tensor:
    """The greater of two detectors: sharing a pattern with anyone, and sharing that of a client who is left out."""
    classes, features = claims.shape[1:]
    holders = (shares * sizes[:, None] >= ENOUGH_NODES) | (shares >= 1 / classes)
    alike, closest = shared_patterns(claims, holders)
    # Under skew everyone resembles someone.
    middle, deviation = numerics.median_and_deviation(closest.amax(0))
    usual = middle + CHANCE / math.sqrt(features)
    paired = (closest - usual - deviation - LEEWAY) / (CONVICTING - LEEWAY)
    known = (paired > 0) & (before + paired >= 1)
    # Few patterns are known, so chance explains less of a likeness to one.
    following = ((alike * known[:, None]).amax((0, 2)) - usual) / CONVICTING_IF_KNOWN
    return torch.maximum(paired.amax(0), following)


def added(before: Tensor, found: Tensor) -> Tensor:
    """A cumulative sum in Page's manner. `found` is K x detectors, each below 0 while it sees nothing."""
    return (before + found.amax(1).clamp(min=-FORGIVEN)).clamp(0, MOST)


def convicted(evidence: Tensor) -> Tensor:
    """Always fewer than half."""
    return (evidence >= 1) & (evidence > evidence.sort().values[len(evidence) // 2])
