"""Attacks that join a trigger of new nodes to each victim."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.generators.triggered_graph import trigger_edges
from fedtd_fast.attacks.knowledge import Level
from fedtd_fast.attacks.subgraphs.adaptive import train_pattern
from fedtd_fast.attacks.subgraphs.nodes import NodeAttack
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features

MAX_TRIGGER_SIZE = 64
# Trigger features are copied twice on their way into a graph.
COPIES_OF_FEATURES = 3

TriggerNodes = Annotated[int, Field(ge=1, le=MAX_TRIGGER_SIZE)]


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
class SubgraphAttack(NodeAttack):
    """Subclasses write `triggers`, and `fit` if they have something to learn first."""

    trigger_size: TriggerNodes = 4
    """Nodes in a trigger."""
    attachments: TriggerNodes | None = None
    """How many of them are joined to the victim. Unset, one, or as `opt-gdba` chooses. Generators train with their
    attack's own wiring."""
    adaptive: bool = False
    """At test time, use features trained through the deployed model and its guard."""

    @abstractmethod
    def triggers(self, clients: ClientGraphs, victims: Tensor) -> Triggers:
        """For these nodes of the attackers' training or test graphs. Client i is `setup.attackers[i]`."""

    def usual_knowledge(self) -> Level:
        usual = super().usual_knowledge()
        return "rule" if self.adaptive and usual == "own" else usual

    def prepare(self, setup: AttackSetup) -> None:
        if (self.attachments or 1) > self.trigger_size:
            raise InputError(
                f"attack.attachments ({self.attachments}) is more than attack.trigger_size ({self.trigger_size})."
            )
        if self.adaptive and self.knowledge == "own":
            self.result_notes += ("The adaptive trigger was trained without any guard, since attack.knowledge is own.",)
        super().prepare(setup)

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        if not len(victims):
            return clients
        triggers = self.triggers(clients, victims)
        anchors, features = self._anchors(triggers, victims), triggers.features
        if self.adaptive:
            memory.require(4 * COPIES_OF_FEATURES * features.num_nodes * features.width, "the adaptive triggers")
            pattern = train_pattern(self.setup, model, clients, triggers.links, anchors, self.trigger_size, self.target)
            features = Features.from_dense(pattern.rows(clients.features.take(victims).to_dense()))
        if self.volume != 1:
            features = replace(features, values=self.volume * features.values, dense=self.volume * features.dense)
        return self._attach(clients, replace(triggers, features=features), anchors)

    def planted(self, clients: ClientGraphs) -> ClientGraphs:
        triggers = self.triggers(self.own, self.chosen)
        return self._attach(clients, triggers, self.own_nodes[self._anchors(triggers, self.chosen)])

    def _anchors(self, triggers: Triggers, victims: Tensor) -> Tensor:
        if self.attachments is None and triggers.anchors is not None:
            return triggers.anchors
        return victims[:, None].expand(-1, self.attachments or 1)

    def _attach(self, clients: ClientGraphs, triggers: Triggers, anchors: Tensor) -> ClientGraphs:
        attaching, inner = trigger_edges(clients.graph.num_nodes, self.trigger_size, anchors)
        owners = clients.graph.graph_of_node()[anchors[:, 0]].repeat_interleave(self.trigger_size)
        edges = torch.cat([attaching, inner[:, triggers.links.flatten().bool()]], 1)
        return clients.attach(owners, triggers.features, edges)
