"""Who attacks, and who takes part in a round."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.ops.mirror import mirrored, on_host


def share_of(count: int, share: float) -> int:
    """The nearest whole number, and at least one unless the share is 0."""
    return max(math.floor(count * share + 0.5), int(share > 0))


def draw_attackers(clients: int, malicious: float, seed: int) -> Tensor:
    """A flag per client. They are drawn at random, so that a client's number tells a defense nothing."""
    order = seeds.numpy_rng(seed, "attackers").permutation(clients)
    return torch.from_numpy(order < share_of(clients, malicious))


def attackers_per_round(clients: int, participants: int, attackers: int) -> int:
    """Attackers take part in their own proportion, rounded down: 7 of 25 when 30 of 100 attack."""
    return participants * attackers // clients


def draw_participants(attacks: Tensor, count: int, seed: int, round: int, *, stratified: bool) -> Tensor:
    """Client numbers, ascending. A stratified draw has exactly `attackers_per_round` attackers, if that is not 0."""
    if count == len(attacks):
        return _everyone(count, attacks.device)
    flags, rng = on_host(attacks).numpy(), seeds.numpy_rng(seed, "participants", round)
    attackers = attackers_per_round(len(flags), count, int(flags.sum())) if stratified else 0
    if attackers:
        sides = ((flags, attackers), (~flags, count - attackers))
        chosen = np.concatenate([rng.choice(np.flatnonzero(side), size, replace=False) for side, size in sides])
    else:
        chosen = rng.choice(len(flags), count, replace=False)
    return mirrored(torch.from_numpy(np.sort(chosen)), attacks.device)


@functools.lru_cache(maxsize=4)
def _everyone(count: int, device: torch.device) -> Tensor:
    """The same tensor in every round, so that what is worked out from it can be kept."""
    return mirrored(torch.arange(count), device)
