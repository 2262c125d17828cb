"""Combiners: the new model from the accepted updates. If none is accepted, the model stays as it is.

A verdict's `weights` are the coefficients that the updates received, clipping included.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast import seeds, threads
from fedtd_fast.defenses.base import Round, Verdict
from fedtd_fast.defenses.parts.numerics import ratio


@threads.limited_to(1)
def shares(weights: Tensor) -> Tensor:
    """Non-negative weights or flags, scaled to sum to 1 unless all are 0."""
    return ratio(weights.double(), weights.double().sum())


def size_shares(round: Round, accepted: Tensor) -> Tensor:
    """Shares by sample count among the accepted, and equal ones if none of them has a sample."""
    sizes = round.sizes * accepted
    return shares(torch.where(sizes.any(), sizes, accepted))


def clip_factors(norms: Tensor, bound: Tensor | float) -> Tensor:
    return torch.where(norms > bound, bound / norms, 1)


def weighted_sum(
    round: Round, weights: Tensor, accepted: Tensor | None = None, features: Tensor | None = None
) -> Verdict:
    """The model plus Σ weights[k]·update k. `features` is K x few, or one score per client."""
    features = None if features is None else features.reshape(len(weights), -1)
    return Verdict(round.model + round.updates.weighted_sum(weights), weights, accepted, features)


def mean(round: Round, accepted: Tensor, features: Tensor | None = None) -> Verdict:
    return weighted_sum(round, shares(accepted), accepted, features)


def weighted_mean(round: Round, weights: Tensor, features: Tensor | None = None) -> Verdict:
    """A client counts as accepted if its weight is above 0."""
    return weighted_sum(round, shares(weights), weights > 0, features)


def size_weighted_mean(round: Round, accepted: Tensor, features: Tensor | None = None) -> Verdict:
    return weighted_sum(round, size_shares(round, accepted), accepted, features)


def clipped_mean(round: Round, accepted: Tensor, bound: Tensor | float, features: Tensor | None = None) -> Verdict:
    """The mean of the accepted updates, each shrunk to a length of at most `bound`."""
    return weighted_sum(round, shares(accepted) * clip_factors(round.updates.norms(), bound), accepted, features)


def with_noise(verdict: Verdict, deviation: Tensor | float, seed: int, round: Round) -> Verdict:
    """Adds Gaussian noise to every coordinate. It is drawn on the CPU, so that a seed means the same on any device."""
    noise = torch.randn(len(verdict.model), generator=seeds.torch_rng(seed, "defense noise", round.number))
    return replace(verdict, model=verdict.model + deviation * noise.to(verdict.model.device))
