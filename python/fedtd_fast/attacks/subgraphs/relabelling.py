"""What every graph attack does: choose victims, trigger each, and relabel them."""

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import ops, seeds
from fedtd_fast.attacks.base import AttackSetup, GraphAttack
from fedtd_fast.attacks.subgraphs.crews import MAX_CREWS, Crew, form_crews
from fedtd_fast.attacks.subgraphs.typicality import cluster_scores
from fedtd_fast.attacks.subgraphs.victims import Base, budgets, choose
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops import ragged
from fedtd_fast.settings import Share

VictimChoice = Literal["random", "degree", "clustering", "cluster"]


@dataclass
class RelabellingAttack(GraphAttack):
    """`own` holds the attackers' clean training graphs, and `chosen` the victims among their nodes."""

    poison_rate: Share = 0.3
    """Victims, as a share of `poison_base`."""
    poison_base: Base = "pool"
    """The `pool` is an attacker's labelled nodes that neither train nor test. FedTD's paper counts `all` its nodes."""
    victims: VictimChoice = "random"
    """`random`, the highest `degree` or `clustering`, or as in UGBA those of low degree near the centre of a `cluster`
    of GCN embeddings. Ties fall at random."""
    volume: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """At test time, the trigger's features are multiplied by this."""

    def fit(self) -> None:
        """Runs once, after the victims are chosen."""

    @abstractmethod
    def poisoned(self) -> ClientGraphs:
        """All clients' training graphs, with the triggers as they are now."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        self.own: ClientGraphs = setup.clients.select(setup.attackers)
        self._own_nodes = ragged.gather(setup.clients.ptr, setup.attackers)[0]
        self.chosen = choose(self.own, budgets(self.own, self.poison_rate, self.poison_base), *self._victim_scores())
        self.fit()
        self._poisoned = self.poisoned()

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        return self._poisoned

    @functools.cached_property
    def crew_of(self) -> Tensor:
        """Which shared network each attacker uses."""
        return torch.arange(len(self.own), device=self.own.device) % (1 if self.report == "collude" else MAX_CREWS)

    def form_crews(self, victims: Tensor) -> list[Crew]:
        return form_crews(self.own, self.setup.attackers, self.crew_of, victims, self.setup.seed)

    def _victim_scores(self) -> list[Tensor]:
        # Drawn for all clients' nodes, so that an attacker's victims do not depend on who else attacks.
        nodes, rng = self.setup.clients.graph.num_nodes, seeds.torch_rng(self.setup.seed, "victims")
        luck = torch.rand(nodes, generator=rng).to(self.own.device)[self._own_nodes]
        if self.victims == "degree":
            return [-self.own.graph.degrees(), luck]
        if self.victims == "clustering":
            return [-torch.as_tensor(ops.clustering(self.own.graph)), luck]
        if self.victims == "cluster":
            scores = cluster_scores(self.own, self.form_crews(self._own_nodes[:0]), self.crew_of, self.setup.classes)
            return [self.own.labels == self.target, scores, luck]
        return [luck]
