"""What a backdoor does on nodes and on whole graphs alike: choose victims, trigger each, and relabel them."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from fedtd_fast import ops, seeds
from fedtd_fast.attacks.base import AttackSetup, GraphAttack
from fedtd_fast.attacks.victims import choose, share_of
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops import ragged
from fedtd_fast.settings import Share

MAX_GROUPS = 8


@dataclass(frozen=True)
class Candidates:
    """`eligible` flags the attackers' rows that may become victims, of which those of lowest `scores` do. Later scores
    break the ties of earlier ones. For each attacker, `poison_rate` is a share of its count in `base`."""

    eligible: Tensor
    base: Tensor
    scores: list[Tensor]


@dataclass
class RelabellingAttack(GraphAttack):
    """`own` holds the attackers' clean training graphs, and `chosen` the victims among their rows.

    `own_rows` and `own_nodes` give the number that each row and each node of `own` has among those of all clients.
    """

    # Attackers beyond this number share trained networks, in rotation.
    most_groups: ClassVar[int] = MAX_GROUPS

    poison_rate: Share = 0.3

    @abstractmethod
    def candidates(self) -> Candidates: ...

    def fit(self) -> None:
        """Runs once, after the victims are chosen."""

    @abstractmethod
    def planted(self, clients: Any) -> ClientGraphs:
        """All clients' training graphs, in which the victims are relabelled already, with a trigger on each."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        self.own: Any = setup.clients.select(setup.attackers)
        self.own_rows = ragged.gather(setup.clients.ptr, setup.attackers)[0]
        self.own_nodes = ragged.gather(setup.clients.graph.ptr, setup.attackers)[0]
        candidates = self.candidates()
        # At least one victim each, or most of thousands of small attackers would be honest.
        budgets = share_of(candidates.base, self.poison_rate).clamp(min=int(self.poison_rate > 0))
        # Drawn for all clients, so that an attacker's victims do not depend on who else attacks.
        luck = self.luck(len(setup.clients.labels), "victims")[self.own_rows]
        self.chosen = choose(self.own, candidates.eligible, budgets, *candidates.scores, luck)
        self.fit()
        self._poisoned = self.poisoned()

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        return self._poisoned

    @property
    def is_frozen(self) -> bool:
        """Whether a `remembered` trigger is the same whatever the round and the model. A user's subclass may make it
        depend on either, so it must say so itself."""
        return type(self).__module__.startswith("fedtd_fast.")

    def poisoned(self) -> ClientGraphs:
        """All clients' training graphs, with the triggers as they are now."""
        if not len(self.chosen):
            return self.setup.clients
        return self.planted(self.setup.clients.relabelled(self.own_rows[self.chosen], self.target))

    @functools.cached_property
    def group_of(self) -> Tensor:
        """Which shared network each attacker uses."""
        groups = 1 if self.report == "collude" else self.most_groups
        return torch.arange(len(self.own), device=self.own.device) % groups

    def identities(self) -> Tensor:
        """The client whose trigger each attacker uses."""
        ids = self.setup.attackers
        return ids[:1].expand_as(ids) if self.report == "collude" else ids

    def luck(self, count: int, purpose: str) -> Tensor:
        return torch.rand(count, generator=seeds.torch_rng(self.setup.seed, purpose)).to(self.setup.attackers.device)

    def highest_first(self, measure: str) -> list[Tensor]:
        """Scores that rank the attackers' nodes by falling `degree` or `clustering`. Any other measure gives none."""
        if measure == "degree":
            return [-self.own.graph.degrees()]
        return [-torch.as_tensor(ops.clustering(self.own.graph))] if measure == "clustering" else []


A = TypeVar("A", bound=RelabellingAttack)
Trigger = Callable[[A, ClientGraphs, Tensor, Tensor], ClientGraphs]


def remembered(trigger: Trigger[A]) -> Any:
    """For `trigger`: every scored round then gets the same graphs as the first, which are packed only once."""
    key = f"_latest {trigger.__qualname__}"

    @functools.wraps(trigger)
    def once(attack: A, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        if not attack.is_frozen:
            return trigger(attack, clients, victims, model)
        # An outdated one is freed first: with a million clients, it takes gigabytes.
        if not ((latest := vars(attack).pop(key, None)) and latest[0] is clients and torch.equal(latest[1], victims)):
            del latest
            latest = clients, victims, trigger(attack, clients, victims, model)
        vars(attack)[key] = latest
        return latest[2]

    return once
