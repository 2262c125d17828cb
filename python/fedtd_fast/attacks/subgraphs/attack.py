"""What every graph attack does: choose victims, join a trigger to each, and relabel them."""

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import ops, seeds
from fedtd_fast.attacks.base import AttackSetup, GraphAttack
from fedtd_fast.attacks.generators.scene import trigger_edges
from fedtd_fast.attacks.subgraphs.crews import MAX_CREWS, Crew, form_crews
from fedtd_fast.attacks.subgraphs.typicality import cluster_scores
from fedtd_fast.attacks.subgraphs.victims import Base, budgets, choose
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.settings import Share

MAX_TRIGGER_SIZE = 64
VictimChoice = Literal["random", "degree", "clustering", "cluster"]


@dataclass(frozen=True)
class Triggers:
    """One trigger of s nodes for each of m victims.

    `features` has m·s rows, trigger by trigger. `links` is m x s(s − 1)/2 and says which pairs of a trigger's nodes are
    joined, in the order of `torch.triu_indices(s, s, 1)`. `anchors[i, j]` is the real node that node j of trigger i is
    joined to; without it, node 0 is joined to the victim.
    """

    features: Features
    links: Tensor
    anchors: Tensor | None = None


@dataclass
class SubgraphAttack(GraphAttack):
    """Subclasses write `triggers`, and `fit` if they have something to learn first.

    `own` holds the attackers' clean training graphs, and `chosen` the victims among their nodes.
    """

    trigger_size: Annotated[int, Field(ge=1, le=MAX_TRIGGER_SIZE)] = 4
    poison_rate: Share = 0.3
    poison_base: Base = "pool"
    victims: VictimChoice = "random"

    def fit(self) -> None:
        """Runs once, after the victims are chosen."""

    @abstractmethod
    def triggers(self, clients: ClientGraphs, victims: Tensor) -> Triggers:
        """For these nodes of the attackers' training or test graphs. Client i is `setup.attackers[i]`."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        self.own: ClientGraphs = setup.clients.select(setup.attackers)
        self._own_nodes = ragged.gather(setup.clients.ptr, setup.attackers)[0]
        self.chosen = choose(self.own, budgets(self.own, self.poison_rate, self.poison_base), *self._victim_scores())
        self.fit()
        self._poisoned = self.poisoned()

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        return self._poisoned

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        if not len(victims):
            return clients
        triggers = self.triggers(clients, victims)
        return self._attach(clients, triggers, victims[:, None] if triggers.anchors is None else triggers.anchors)

    def poisoned(self) -> ClientGraphs:
        """All clients' training graphs, with the triggers as they are now."""
        if not len(self.chosen):
            return self.setup.clients
        triggers = self.triggers(self.own, self.chosen)
        anchors = self._own_nodes[self.chosen[:, None] if triggers.anchors is None else triggers.anchors]
        return self._attach(self.setup.clients.relabelled(self._own_nodes[self.chosen], self.target), triggers, anchors)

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

    def _attach(self, clients: ClientGraphs, triggers: Triggers, anchors: Tensor) -> ClientGraphs:
        attaching, inner = trigger_edges(clients.graph.num_nodes, self.trigger_size, anchors)
        owners = clients.graph.graph_of_node()[anchors[:, 0]].repeat_interleave(self.trigger_size)
        edges = torch.cat([attaching, inner[:, triggers.links.flatten().bool()]], 1)
        return clients.attach(owners, triggers.features, edges)
