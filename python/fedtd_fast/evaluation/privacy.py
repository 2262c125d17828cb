"""The ε of a run, for the sampling that really ran, or the reason why any figure would be false.

It protects one honest client's data as a whole from whoever sees every global model. Under the server's noise, a run is
compared with one in which that client sends zeros, so the sensitivity is the bound. Where clients add the noise, it is
compared with one in which the client has any other data, and the data are protected from the server too.
"""

import decimal
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast.defenses.base import Defense, Mechanism, Needs
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.evaluation.scores import Undefined
from fedtd_fast.models.layout import Layout

UNPROTECTED = {
    Needs.REPORTS: "asks clients for reports that carry no noise",
    Needs.ROOT_DATA: "reads root data, which are taken from the clients without noise",
    Needs.VALIDATORS: "has clients judge models on their data, without noise",
}
SEEDED = "The simulator's noise is seeded, so ε describes the mechanism, and does not protect what is saved."
SCOPE = (
    "ε covers the global models, and not the scores or the history. It takes as public what was worked out from all "
    "clients' data before training, such as the means that standardise inputs or fill gaps in them."
)
SHARED_DATA = "ε covers one client, and not data that several clients hold, as they do under this partition."
SECURE_AGGREGATION = "Secure aggregation is only simulated: the defense got only the sum, but no cryptography ran."


@dataclass(frozen=True)
class Exposure:
    """A client took part in at most `rounds`, or with a `chance` it was drawn independently in each of so many."""

    rounds: int
    chance: float | None = None


def epsilon(mechanism: Mechanism, exposure: Exposure) -> float:
    """By Rényi accounting, which never gives less than the true ε."""
    if not mechanism.noise:
        raise Undefined("defense.noise is 0")
    try:
        import dp_accounting as accounting
    except ImportError as error:
        raise Undefined('dp-accounting is not installed: pip install "fedtd-fast[privacy]"') from error
    # A client that adds its own noise hides what it sent, and not that it sent. Two updates differ by twice the bound.
    event = accounting.GaussianDpEvent(mechanism.noise / 2 if mechanism.local else mechanism.noise)
    if exposure.chance is not None:
        event = accounting.PoissonSampledDpEvent(exposure.chance, event)
    if not exposure.rounds:
        return 0.0
    # The accountant logs each order that it skips, which can only raise ε.
    log = logging.getLogger("absl")
    was_disabled, log.disabled = log.disabled, True
    try:
        found = float(accounting.rdp.RdpAccountant().compose(event, exposure.rounds).get_epsilon(mechanism.delta))
    except ArithmeticError:
        found = math.inf
    finally:
        log.disabled = was_disabled
    if not math.isfinite(found):
        raise Undefined("defense.noise is too small for a finite ε")
    return found


def statement(value: float, mechanism: Mechanism, exposure: Exposure) -> str:
    rounds = f"{exposure.rounds:,} round{'s' * (exposure.rounds != 1)}"
    if exposure.chance is None:
        rounds = f"the most that a client was drawn for, {rounds}"
    elif exposure.chance < 1:
        rounds += f", for each of which it was drawn with a chance of {exposure.chance:g}"
    # Rounded up, since a smaller ε is a stronger claim.
    shown = float(decimal.Context(4, decimal.ROUND_CEILING).create_decimal(repr(value)))
    change = "replacing" if mechanism.local else "adding or removing"
    return (
        f"ε is {shown:g} at δ = {mechanism.delta:g}, for {change} one honest client's data, over {rounds}. "
        f"{SEEDED} {SCOPE}"
    )


def leaks(
    chain: Chain, layout: Layout, private: Tensor | None, warmup_rounds: int, knowledge: str | None
) -> Iterator[str]:
    """Each way in which the run lets a client's data reach the model past the chain's mechanism.

    `private` lists the columns that never leave a client, and `knowledge` is the attackers'.
    """
    place, mechanism = next((at, found) for at, stage in enumerate(chain.stages) if (found := stage.mechanism()))
    for at, (name, stage) in enumerate(zip(chain.names, chain.stages, strict=True)):
        yield from (f"{name} {what}" for need, what in UNPROTECTED.items() if need in stage.needs)
        if at != place and (what := _interference(stage, before=at < place)):
            yield f"{name} {what}"
    if mechanism.altered:
        yield f"{chain.names[place]} overrides {mechanism.altered[0]}, so its mechanism is not the one accounted for"
    if warmup_rounds:
        yield "the warm-up rounds train on the clients' data without noise (train.warmup_rounds)"
    first = layout.without_statistics().size
    if layout.size - first > (0 if private is None else int((private >= first).sum())):
        yield "BatchNorm's running statistics are averaged without noise (train.personalize=fedbn keeps them private)"
    if knowledge == "updates" and not mechanism.local:
        yield "the attackers see honest clients' updates before the noise is added (attack.knowledge)"


def _interference(stage: Defense, *, before: bool) -> str | None:
    """What only changes local training, or the model once it has its noise, does no harm."""
    if stage.hooks & {"aggregate", "filter_round", "client_models"}:
        return "selects, weighs or combines single updates, so one client can change what the others contribute"
    if "mean_shares" in stage.hooks and not torch.allclose(stage.mean_shares(torch.tensor([1, 3])), torch.tensor(0.5)):
        return "weighs clients unequally, such as by their sizes"
    if before and "after_aggregate" in stage.hooks:
        return "changes the aggregate before the noise is added"
    return "changes updates after they are clipped" if not before and "before_upload" in stage.hooks else None
