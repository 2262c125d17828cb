"""Makes a filter of a rule, so that it can stand before another in a chain.

A rule whose step is Σ c_k·Δ_k + r passes on the n updates with c_k > 0, each times n·c_k, and r is added at the end.
The plain mean of what it passes on is then the rule's own step.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fedtd_fast import seeds
from fedtd_fast.defenses.base import Defense, Filtered, Needs, Round, Verdict
from fedtd_fast.training.hooks import forked
from fedtd_fast.updates import DenseUpdates

# As a share of the step, or of a factor: less than this is rounding.
ROUNDING = 1e-5
TRIAL_CLIENTS = 16


def passed_on(round: Round, verdict: Verdict) -> Filtered:
    coefficients, added = _coefficients(round, verdict)
    if not len(kept := (coefficients != 0).nonzero().flatten()):
        return Filtered(None, accepted=verdict.accepted, features=verdict.features, added=added)
    factors, passed = len(kept) * coefficients[kept], round if len(kept) == len(coefficients) else round.select(kept)
    if ((factors - 1).abs() > ROUNDING).any():
        passed = replace(passed, updates=passed.updates.scaled(factors))

    def sources(later: Tensor) -> Tensor:
        return torch.zeros_like(coefficients).index_copy_(0, kept, later.double() * factors)

    return Filtered(passed, sources, verdict.accepted, verdict.features, added)


def sums_whole_updates(defense: Defense) -> bool:
    """Tries a copy on made-up updates and on their opposites. Noise stays as it is, but a median's remainder flips."""
    setup, shapes = defense.setup, defense.report_shapes()
    if Needs.REPORTS in defense.needs and not shapes:
        return True
    count, rng = min(setup.participants, TRIAL_CLIENTS), seeds.torch_rng(0, "chain")

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng).to(setup.device)

    model, clients = drawn(setup.layout.size) / 10, torch.arange(count, device=setup.device)
    updates = (drawn(count, len(model)) + drawn(len(model)) / 2) / 10
    reports = {name: drawn(count, *(size or count for size in shape)).abs() for name, shape in (shapes or {}).items()}
    rounds = (Round(1, model, DenseUpdates(sign * updates), clients, clients * 0 + 1, reports) for sign in (1, -1))
    one, other = (_coefficients(round, forked(defense).aggregate(round))[1] for round in rounds)
    return one is None or other is None or bool(cosine_similarity(one, other, dim=0) > -0.5)


def _coefficients(round: Round, verdict: Verdict) -> tuple[Tensor, Tensor | None]:
    """c and r. A verdict's weights may have any scale: they are the coefficients, or else shares of their sum."""
    given = next((flags for flags in (verdict.weights, verdict.accepted) if flags is not None), round.sizes * 0 + 1)
    weights = given.double() if verdict.accepted is None else given.double() * verdict.accepted
    total, scale = round.updates.weighted_sum(weights), float(weights.sum()) or 1.0
    rest, rest_of_shares = (verdict.model - (round.model + step) for step in (total, total / scale))
    if verdict.weights is None or rest_of_shares.norm() < rest.norm() / 2:
        weights, rest = weights / scale, rest_of_shares
    negligible = ROUNDING * (verdict.model - round.model).norm() + torch.finfo().eps * round.model.norm()
    return weights, None if rest.norm() <= negligible else rest
