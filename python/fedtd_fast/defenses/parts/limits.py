"""Settings and preconditions that several defenses share."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from fedtd_fast.defenses.base import Defense, Needs
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Index

# The method as its authors published it, or as the non-IID study of Ye et al. (2025) ran it.
Variant = Literal["original", "study"]


@dataclass
class CountingDefense(Defense):
    """A defense that assumes so many `attackers` in a round: by default, as many as the threat model has."""

    needs = Needs.ATTACKER_COUNT

    attackers: Index | None = None
    """f, the attackers to assume among a round's K clients. Unset, it is the threat model's count."""

    @property
    def assumed_attackers(self) -> int:
        return (self.setup.attacker_count or 0) if self.attackers is None else self.attackers

    def require_participants(self, name: str, per_attacker: int, extra: int) -> None:
        """Refuses fewer than `per_attacker`·f + `extra` clients in a round, unless f = 0."""
        assumed, present = self.assumed_attackers, self.setup.participants
        if assumed > self.tolerated(present, per_attacker, extra):
            raise InputError(
                f"{name} needs at least {per_attacker * assumed + extra} clients per round to withstand {assumed} "
                f"attackers, but has {present}. Use more clients, lower malicious, or set "
                f"defense.attackers={self.tolerated(present, per_attacker, extra)}."
            )

    def tolerated(self, present: int, per_attacker: int = 1, extra: int = 1) -> int:
        """The assumed attackers, or as many as `present` clients can withstand when uploads have gone missing."""
        return max(0, min(self.assumed_attackers, (present - extra) // per_attacker))


def count_of(total: int, share: float) -> int:
    """⌊share·total⌋, with the share read as the decimal that was typed: in binary, 0.29 · 100 falls short of 29."""
    return math.floor(Fraction(str(share)) * total)
