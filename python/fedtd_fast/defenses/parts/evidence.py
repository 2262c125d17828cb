"""fedtd-guard's detectors, and the evidence that they add up over rounds. A client is left out at 1."""

import math

import torch
from torch import Tensor

from fedtd_fast.defenses.parts import numerics
from fedtd_fast.defenses.parts.claims import Claims, shared_patterns

# A quiet round takes off the first. The second is then 25 quiet rounds from a pardon.
FORGIVEN, MOST = 0.2, 6.0
# Likeness counts from here. Honest clients' data never change, so a chance likeness comes back in every round, and any
# that counted at all would add up to a conviction.
SUSPECT = 0.42
# It counts from the first for a convicted client, whose pattern may fade, and where `Pairs.dissent` reaches the second.
SOONER_SUSPECT, STRONG_DISSENT = 0.25, 0.25
# Clients differ over real features, and hardly over a trigger's. A wider spread of support is taken off a likeness.
USUAL_SPREAD = 0.1
# Making this share of a convicted pair's claims counts as following them.
FOLLOWING = 0.3
# This much more convicts in one round.
CONVICTING = 0.1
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


def of_patterns(claims: Claims, shares: Tensor, sizes: Tensor, before: Tensor) -> Tensor:
    """The greater of two detectors: sharing a pattern with anyone, and sharing that of clients who are left out."""
    classes, features = claims.model.shape
    holders = (shares * sizes[:, None] >= ENOUGH_NODES) | (shares >= 1 / classes)
    pairs = shared_patterns(claims, holders)
    # Under skew everyone resembles someone, so a likeness must also stand out.
    usual = numerics.median(pairs.likeness.amax(0)) + CONVICTING
    ordered, middle = pairs.support.sort(2).values, (len(before) - 1) // 2
    spread = (ordered - ordered[..., middle, None]).abs().sort(2).values[..., middle]
    likeness = pairs.likeness * pairs.unexplained - (spread - USUAL_SPREAD).clamp(min=0)
    likeness -= CHANCE / math.sqrt(features)
    least = torch.where(pairs.dissent >= STRONG_DISSENT, SOONER_SUSPECT, SUSPECT)
    paired = (likeness - least.maximum(usual)) / CONVICTING
    held = (likeness - usual.clamp(min=SOONER_SUSPECT)) / CONVICTING
    known = (paired > 0) & (before + paired >= 1)
    known &= known.gather(1, pairs.partners)
    following = (pairs.support.where(known[..., None], 0).amax(1) - FOLLOWING) / CONVICTING
    return torch.maximum(held.where(before >= 1, paired), following.clamp(max=MOST / 2)).amax(0)


def added(before: Tensor, found: Tensor) -> Tensor:
    """A cumulative sum in Page's manner. `found` is K x detectors, each below 0 while it sees nothing."""
    return (before + found.amax(1).clamp(min=-FORGIVEN)).clamp(0, MOST)


def convicted(evidence: Tensor) -> Tensor:
    """Always fewer than half."""
    return (evidence >= 1) & (evidence > evidence.sort().values[len(evidence) // 2])
