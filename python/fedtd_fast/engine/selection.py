"""Who attacks, and who takes part in a round."""

import functools

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.config import share_of
from fedtd_fast.ops.mirror import mirrored, on_host
from fedtd_fast.training.settings import Draw


def draw_attackers(clients: int, malicious: float, seed: int) -> Tensor:
    """A flag per client. They are drawn at random, so that a client's number tells a defense nothing."""
    order = seeds.numpy_rng(seed, "attackers").permutation(clients)
    return torch.from_numpy(order < share_of(clients, malicious))


def attackers_per_round(clients: int, participants: int, attackers: int, draw: Draw) -> int:
    """What defenses are told: the most that a round has, or under a random draw their share rounded down."""
    return (participants * attackers + (clients - 1) * (draw == "mean")) // clients


def draw_participants(attacks: Tensor, count: int, seed: int, round: int, draw: Draw) -> Tensor:
    """Client numbers, ascending."""
    if count == len(attacks):
        return _everyone(count, attacks.device)
    flags, rng = on_host(attacks).numpy(), seeds.numpy_rng(seed, "participants", round)
    if (attackers := _attackers_in(round, len(flags), count, int(flags.sum()), draw)) is None:
        chosen = rng.choice(len(flags), count, replace=False)
    else:
        sides = ((flags, attackers), (~flags, count - attackers))
        chosen = np.concatenate([rng.choice(np.flatnonzero(side), size, replace=False) for side, size in sides])
    return mirrored(torch.from_numpy(np.sort(chosen)), attacks.device)


def draw_independently(attacks: Tensor, chance: float, seed: int, round: int) -> Tensor:
    """Poisson sampling, under which a round may have nobody. Client numbers, ascending."""
    if chance == 1:
        return _everyone(len(attacks), attacks.device)
    luck = seeds.numpy_rng(seed, "participants", round).random(len(attacks))
    return mirrored(torch.from_numpy(np.flatnonzero(luck < chance)), attacks.device)


@functools.lru_cache(maxsize=4)
def _everyone(count: int, device: torch.device) -> Tensor:
    """The same tensor in every round, so that what is worked out from it can be kept."""
    return mirrored(torch.arange(count), device)


def _attackers_in(round: int, clients: int, participants: int, attackers: int, draw: Draw) -> int | None:
    """None leaves the number to chance."""
    if draw == "random" or not attackers:
        return None
    if draw == "floor":
        return participants * attackers // clients or None
    # The total after each round is the whole number nearest to what is due.
    before, after = (
        (2 * rounds * participants * attackers + clients) // (2 * clients) for rounds in (round - 1, round)
    )
    return after - before
